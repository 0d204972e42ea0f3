#pragma once

#include <mutex>
#include <optional>

#include "core/requests/requests.h"
#include "storage/fs/file_system.h"

namespace embank {

// Knows which operations on files are in progress, and so can tell a hung disk from a slow one: on
// a slow disk, each operation ends, however long the whole work takes. Safe for many threads.
class DiskWatch {
 public:
  // A disk counts as hung once an operation is this much later than a slow disk would be.
  static constexpr Clock::duration kPatience = std::chrono::seconds(30);

  // An operation is in progress for as long as this object lives. The path must outlive it.
  class Operation {
   public:
    // `bytes` is how much it may have to move to or from the disk.
    Operation(DiskWatch& watch, const Path& path, std::uint64_t bytes = 0);
    Operation(const Operation&) = delete;
    Operation& operator=(const Operation&) = delete;
    ~Operation();

   private:
    friend class DiskWatch;

    DiskWatch& watch_;
    const Path& path_;
    Clock::time_point start_;
    std::uint64_t bytes_;
    Operation* next_ = nullptr;
  };

  // Wraps a file system so that every operation is watched. This object must outlive the result.
  std::shared_ptr<FileSystem> watched(std::shared_ptr<FileSystem> files);

  // Describes an operation that has taken `patience` longer than a slow disk needs for its bytes,
  // if there is one. With a `directory`, only operations under it count.
  std::optional<std::string> stall(Clock::duration patience, const Path& directory = {}) const;

 private:
  mutable std::mutex mutex_;
  Operation* newest_ = nullptr;  // A linked list, so that closing a file allocates nothing.
};

}  // namespace embank
