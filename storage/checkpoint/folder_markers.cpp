#include "storage/checkpoint/folder_markers.h"

#include <sstream>

#include "base/text.h"

namespace embank {
namespace {

constexpr const char* kRememberedFolderName = "folder";

std::string describe_folder(ReadableFiles& files, const Path& folder) {
  return concat(folder, "\n", to_hex(folder_id(files, folder)), "\n");
}

}  // namespace

std::uint64_t folder_id(ReadableFiles& files, const Path& folder) {
  const std::optional<std::string> id = files.read_if_there(folder / kFolderIdName);
  return id ? checksum(bytes_of(*id)) : 0;
}

std::string to_file_text(const LogLink& link) {
  return concat(to_hex(link.id), "\n", link.log, "\n", link.folder, "\n", to_hex(link.segment),
                "\n", to_hex(link.epoch), "\n");
}

std::optional<LogLink> linked_log(ReadableFiles& files, const Path& folder) {
  const std::optional<std::string> text = files.read_if_there(folder / kLogLinkName);
  if (!text) return std::nullopt;
  LogLink link;
  std::istringstream(*text) >> std::hex >> link.id >> link.log >> link.folder >> link.segment >>
      link.epoch;
  return link;
}

void unlink_log(FileSystem& files, const Path& folder) {
  if (!linked_log(files, folder)) return;
  files.remove(folder / kLogLinkName);
  files.sync_directory(folder);
}

void remember_folder(FileSystem& files, const Path& log, const Path& folder) {
  const std::string text = describe_folder(files, folder);
  const Path file = log / kRememberedFolderName;
  if (files.read_if_there(file) != text) files.replace(file, bytes_of(text));
}

bool folder_was_replaced(ReadableFiles& files, const Path& log, const Path& folder) {
  const std::string known = files.read_if_there(log / kRememberedFolderName).value_or("");
  return known.starts_with(concat(folder, "\n")) && known != describe_folder(files, folder);
}

}  // namespace embank
