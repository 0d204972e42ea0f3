// The small files that tie a folder of checkpoints to its store and to that store's log. They let a
// start notice a folder or a log that was replaced, or whose mount is missing.
#pragma once

#include "storage/fs/file_system.h"

namespace embank {

inline constexpr const char* kFolderIdName = ".folder-id";
inline constexpr const char* kFolderLockName = ".lock";
inline constexpr const char* kLogLinkName = ".log-link";

// Equal on all nodes that share the folder. 0 if the lead has not given it an id yet.
std::uint64_t folder_id(ReadableFiles& files, const Path& folder);

// A folder has this file while a log may hold changes that none of its checkpoints has: from the
// start of a store with a log until its clean stop. In a cluster it names the lead's log.
struct LogLink {
  std::uint64_t id = 0;  // The log's id, as LogFolder::id gives it.
  Path log;
  // The segment that the store's last start began, and its epoch. They are 0 in a cluster, where
  // the members know better how far the log must reach.
  std::uint64_t segment = 0;
  std::uint64_t epoch = 0;
  // The folder's own path at that time, with links resolved. This tells it from a copy.
  Path folder;
};

std::string to_file_text(const LogLink& link);
std::optional<LogLink> linked_log(ReadableFiles& files, const Path& folder);
void unlink_log(FileSystem& files, const Path& folder);

// Records in a lead's log which folder has its checkpoints. A start can then tell that folder from
// a bare mount point, even before the first checkpoint.
void remember_folder(FileSystem& files, const Path& log, const Path& folder);
// Whether the log remembers another folder at that very path.
bool folder_was_replaced(ReadableFiles& files, const Path& log, const Path& folder);

}  // namespace embank
