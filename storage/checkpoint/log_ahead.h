// The newest checkpoint of a folder is not the store's newest state while the log has later
// changes. These functions keep a reader from taking the one for the other.
#pragma once

#include "embank/error.h"
#include "storage/fs/file_system.h"

namespace embank {

struct LocatedCheckpoint {
  Path directory;
  // The version that the store's log has reached, if that is beyond the checkpoint's.
  std::optional<Version> log_version;
  // Why the checkpoint cannot stand for the store, and what to do. Empty if it can.
  std::string doubt;
};

// As locate_checkpoint. Unless `path` names one checkpoint, this also reads the store's log, if it
// can be found: beside the folder, or where its LogLink says. The store may be running.
LocatedCheckpoint locate_beside_log(FileSystem& files, const Path& path);

// Like locate_beside_log, but a doubt is thrown as invalid_argument.
Path locate_current_checkpoint(FileSystem& files, const Path& path);

}  // namespace embank
