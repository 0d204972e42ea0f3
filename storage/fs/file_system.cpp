#include "storage/fs/file_system.h"

#include <utility>

#include "core/model/errors.h"

namespace embank {

std::string ReadableFiles::read_all(const Path& file) {
  std::string text(size(file), '\0');
  text.resize(read(file, 0, std::as_writable_bytes(std::span(text))));
  return text;
}

std::optional<std::string> ReadableFiles::read_if_there(const Path& file) {
  try {
    return read_all(file);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
    return std::nullopt;
  }
}

void FileSystem::make_directories(const Path& directory) {
  bool made = false;
  try {
    made = make_directory(directory);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found || !directory.has_relative_path()) throw;
    make_directories(directory.parent_path());
    made = make_directory(directory);
  }
  // An empty directory may have been made by a process that crashed before it synced the parent.
  if (made || list(directory).empty()) sync_directory(directory.parent_path());
}

void FileSystem::replace(const Path& file, Bytes content) {
  replace_unsynced(file, content);
  sync_directory(file.parent_path());
}

void FileSystem::replace_unsynced(const Path& file, Bytes content) {
  const Path partial = file.string() + ".partial";
  try {
    const auto written = create(partial);
    written->write(0, {&content, 1});
    written->sync();
    rename(partial, file);
  } catch (const Error&) {
    failure_of([&] { remove(partial); });
    throw;
  }
}

void FileSystem::copy(const Path& from, const Path& to) {
  std::vector<std::byte> buffer(std::size_t{1} << 20);
  const auto copied = create(to);
  std::uint64_t offset = 0;
  while (const std::size_t size = read(from, offset, buffer)) {
    const Bytes piece(buffer.data(), size);
    copied->write(std::exchange(offset, offset + size), {&piece, 1});
  }
  copied->sync();
}

void FileSystem::remove_directory(const Path& directory) {
  for (const std::string& name : list(directory)) remove(directory / name);
  remove(directory);
}

bool is_url(const Path& path) {
  // One slash is enough, since Python's pathlib turns "s3://bucket" into "s3:/bucket". Colons may
  // come before it, as in fsspec's "simplecache::s3://bucket".
  const std::string text = lowercase(path.native());
  const std::size_t slash = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+-._:");
  const bool starts_with_letter = text[0] >= 'a' && text[0] <= 'z';
  return starts_with_letter && slash != std::string::npos && text.compare(slash - 1, 2, ":/") == 0;
}

void check_not_url(std::string_view what, const Path& path) {
  if (!is_url(path)) return;
  throw invalid_argument(what, " is the URL ", quote(path.native()),
                         ", but only `embank copy` takes URLs: give a local or mounted path, and "
                         "copy checkpoints to or from there with `embank copy SOURCE DEST`");
}

Path normal_path(const Path& path) {
  const Path normal = std::filesystem::absolute(path).lexically_normal();
  return normal.has_filename() ? normal : normal.parent_path();
}

bool has_name(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

Path without_links(const Path& path) {
  std::error_code unknown;
  const Path resolved = std::filesystem::weakly_canonical(path, unknown);
  return unknown ? path : resolved;
}

}  // namespace embank
