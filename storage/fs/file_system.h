// All access to files goes through here, so that tests can fail any operation and lose what was not
// synced.
//
// Failures are thrown as an Error that names the file: out_of_capacity for a full disk, not_found
// for a missing file, and otherwise unavailable.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/checksum.h"

namespace embank {

using Path = std::filesystem::path;

// What a reader needs. Safe for many threads.
class ReadableFiles {
 public:
  virtual ~ReadableFiles() = default;

  virtual std::uint64_t size(const Path& file) = 0;
  // Gives fewer bytes only at the end of the file.
  virtual std::size_t read(const Path& file, std::uint64_t offset, std::span<std::byte> out) = 0;
  // Sorted names. None if there is no such directory.
  virtual std::vector<std::string> list(const Path& directory) = 0;

  // While the result lives, FileSystem::claim fails for this file, in any process.
  virtual std::shared_ptr<void> pin(const Path& file) = 0;

  std::string read_all(const Path& file);
  std::optional<std::string> read_if_there(const Path& file);
};

// For one thread at a time.
class WritableFile {
 public:
  virtual ~WritableFile() = default;

  virtual void write(std::uint64_t offset, std::span<const Bytes> pieces) = 0;
  // Extends the file with zeros, so that writes there cannot find the disk full.
  virtual void allocate(std::uint64_t offset, std::uint64_t bytes) = 0;
  // Whether that is certain. A file system that copies on write, or a remote one, may break it.
  virtual bool keeps_allocated_room() { return false; }
  virtual void truncate(std::uint64_t size) = 0;
  // Starts what sync() will wait for.
  virtual void start_sync() = 0;
  virtual void sync() = 0;

  // These two say that the bytes before `end` will neither change nor be read soon, so that their
  // memory may serve later writes. That makes nothing durable. The first waits for the disk, and
  // throws if that fails. The second does neither.
  virtual void release(std::uint64_t /*end*/) {}
  virtual void release_in_background(std::uint64_t /*end*/) {}
  // How much more this file's disk can take. 0 if that is not known.
  virtual std::uint64_t free_bytes() { return 0; }

  // Whether the file has been unlinked, so that its data is lost when it is closed. This is cheap.
  virtual bool is_deleted() = 0;
  // Whether the path that it was opened by still leads to it.
  virtual bool is_at_its_path() = 0;
};

// Other users have no access to what it creates. The group has what the umask allows.
class FileSystem : public ReadableFiles {
 public:
  // Creates an empty file, or truncates the one that is there.
  virtual std::unique_ptr<WritableFile> create(const Path& file) = 0;
  virtual std::unique_ptr<WritableFile> reopen(const Path& file) = 0;
  // False if the directory already existed.
  virtual bool make_directory(const Path& directory) = 0;
  virtual void rename(const Path& from, const Path& to) = 0;
  // Removes a file or an empty directory.
  virtual void remove(const Path& path) = 0;
  virtual bool is_link(const Path& path) = 0;
  // Makes the directory's entries durable.
  virtual void sync_directory(const Path& directory) = 0;

  // Keeps readers off a file that is to be deleted: pin() then waits. Null if it is pinned.
  virtual std::shared_ptr<void> claim(const Path& file) = 0;
  // An exclusive lock, which a forked child does not inherit. Null if any other store holds it.
  virtual std::shared_ptr<void> lock(const Path& file) = 0;

  // Makes the directory and its missing parents, durably.
  void make_directories(const Path& directory);
  // Replaces a file atomically and durably: after a crash, it is the old one or the new one.
  void replace(const Path& file, Bytes content);
  // The same, but a loss of power can take it back until the directory has been synced.
  void replace_unsynced(const Path& file, Bytes content);
  // The copy is synced, and its name is not.
  void copy(const Path& from, const Path& to);
  // Removes a directory and the files in it.
  void remove_directory(const Path& directory);
};

std::shared_ptr<FileSystem> local_file_system();

bool is_url(const Path& path);

// Throws invalid_argument if a path that a user gave is a URL. The system would take
// "s3://bucket" for a local folder called "s3:". `what` names the path in the error.
void check_not_url(std::string_view what, const Path& path);

// The absolute path, with no "." or "..", and no slash at its end.
Path normal_path(const Path& path);

bool has_name(const std::vector<std::string>& names, std::string_view name);

// With symbolic links resolved, as far as they can be.
Path without_links(const Path& path);

}  // namespace embank
