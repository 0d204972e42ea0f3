// What ties a folder of checkpoints to the one store that writes there.
#pragma once

#include <optional>

#include "storage/fs/file_system.h"

namespace embank {

inline constexpr const char* kFolderLockName = ".lock";
inline constexpr const char* kLogLinkName = ".log-link";

// By this, the nodes of a cluster tell that they share the folder. 0 if the lead has left none
// there.
std::uint64_t folder_id(ReadableFiles& files, const Path& folder);

// A folder has this while a log may hold changes that none of its checkpoints has: from the start
// of a store with a log until its clean stop. In a cluster it names the lead's log.
struct LogLink {
  std::uint64_t id = 0;  // As LogFolder::id gives it.
  Path log;
  // The segment that the store's last start began, and its epoch. They are 0 in a cluster, where
  // the members know better how far the log must reach.
  std::uint64_t segment = 0;
  std::uint64_t epoch = 0;
  Path folder;  // Where the folder was at that time, without links. A copy of it lies elsewhere.
};

std::optional<LogLink> linked_log(ReadableFiles& files, const Path& folder);
void unlink_log(FileSystem& files, const Path& folder);

// What a lead's log remembers of its folder of checkpoints, to tell it from a bare mount point even
// before there is a checkpoint to miss.
void remember_folder(FileSystem& files, const Path& log, const Path& folder);
// Whether the log remembers another folder at that very path.
bool folder_was_replaced(ReadableFiles& files, const Path& log, const Path& folder);

// The folder in which a running store has its checkpoints. What lies at its path can change: a
// mount drops away and leaves its bare mount point, or the folder is deleted.
class OwnFolder {
 public:
  // Gives the folder the id `random`, unless it has one.
  OwnFolder(FileSystem& files, Path folder, std::uint64_t random);

  // These change the folder's LogLink. Its `folder` is filled in.
  void link_log(const LogLink& link);
  void unlink_log();
  // Whether it had one as the store started.
  bool was_linked() const { return was_linked_; }

  // Throws unless the folder is at its path.
  void check() const;

  // The same, but one that was deleted is made anew. If `insists`, a folder of no store stands in
  // for one that is merely away.
  void reclaim(bool insists);

  // If so, the folder that is away may come back, and its checkpoints will then need the log.
  bool has_stand_in() const;

 private:
  // Open files follow the folder wherever it goes.
  struct Hold {
    std::unique_ptr<WritableFile> id_file;
    std::shared_ptr<void> lock;
  };

  void follow_copy();

  FileSystem& files_;
  Path folder_;
  std::string id_;
  std::string link_;
  bool was_linked_ = false;
  Hold original_;
  std::optional<Hold> stand_in_;
};

}  // namespace embank
