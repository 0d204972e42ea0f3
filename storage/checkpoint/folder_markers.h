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
  std::uint64_t id = 0;  // As LogFolder::id gives it.
  Path log;
  // The segment that the store's last start began, and its epoch. They are 0 in a cluster, where
  // the members know better how far the log must reach.
  std::uint64_t segment = 0;
  std::uint64_t epoch = 0;
  Path folder;  // Where the folder was at that time, without links. A copy of it lies elsewhere.
};

std::string to_file_text(const LogLink& link);
std::optional<LogLink> linked_log(ReadableFiles& files, const Path& folder);
void unlink_log(FileSystem& files, const Path& folder);

// What a lead's log remembers of its folder of checkpoints, to tell it from a bare mount point even
// before there is a checkpoint to miss.
void remember_folder(FileSystem& files, const Path& log, const Path& folder);
// Whether the log remembers another folder at that very path.
bool folder_was_replaced(ReadableFiles& files, const Path& log, const Path& folder);

}  // namespace embank
