#include "storage/file_system.h"

#include "core/errors.h"

namespace embank {

std::string ReadableFiles::read_all(const Path& file) {
  std::string text(size(file), '\0');
  text.resize(read(file, 0, std::as_writable_bytes(std::span(text))));
  return text;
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
  // An empty one may be from a start that ended before this point.
  if (made || list(directory).empty()) sync_directory(directory.parent_path());
}

void FileSystem::replace(const Path& file, Bytes content) {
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
  sync_directory(file.parent_path());
}

void FileSystem::remove_directory(const Path& directory) {
  for (const std::string& name : list(directory)) remove(directory / name);
  remove(directory);
}

}  // namespace embank
