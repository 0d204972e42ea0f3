#pragma once

#include "storage/checkpoint/folder_markers.h"

namespace embank {

// The folder in which a running store has its checkpoints. What lies at its path can change: a
// mount drops away and leaves its bare mount point, or the folder is deleted. Not thread-safe.
class OwnFolder {
 public:
  // Gives the folder the id `random`, unless it has one.
  OwnFolder(FileSystem& files, Path folder, std::uint64_t random);

  // These write and delete the folder's LogLink. link_log fills in its `folder`.
  void link_log(LogLink link);
  void unlink_log();
  // Whether the folder had a LogLink when the store started.
  bool was_linked() const { return was_linked_; }

  // Throws unless the folder is at its path.
  void check() const;

  // Like check(), but a deleted folder is made again. With `insists`, a directory that belongs to
  // no store is also taken as a stand-in for a folder that was moved or unmounted.
  void reclaim(bool insists);

  // While there is a stand-in, the original may come back, and its checkpoints then need the log.
  bool has_stand_in() const;

 private:
  // These open files refer to the folder even after it has been moved or unmounted.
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
