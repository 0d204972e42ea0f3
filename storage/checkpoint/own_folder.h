#pragma once

#include "storage/checkpoint/folder_markers.h"

namespace embank {

// The folder in which a running store has its checkpoints. What lies at its path can change: a
// mount drops away and leaves its bare mount point, or the folder is deleted.
class OwnFolder {
 public:
  // Gives the folder the id `random`, unless it has one.
  OwnFolder(FileSystem& files, Path folder, std::uint64_t random);

  // These change the folder's LogLink. Its `folder` is filled in.
  void link_log(LogLink link);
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
