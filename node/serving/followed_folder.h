#pragma once

#include "node/serving/served_version.h"
#include "storage/checkpoint/checkpoint_chain.h"

namespace embank {

struct Survey {
  std::vector<StoredCheckpoint> checkpoints;  // On the current history, oldest first.
  std::optional<History> history;             // The current one, unless damage hides it.
  Version newest_version = 0;                 // Also if that checkpoint cannot be read.
  bool is_one_checkpoint = false;             // The path is no folder of checkpoints.
  std::string problem;                        // Why there is none, or the last is not the newest.
  std::vector<std::string> remarks;           // One for each checkpoint that cannot be read.

  const StoredCheckpoint* find(std::uint64_t id) const;
};

// A folder of checkpoints, a data directory or one checkpoint. It need not exist yet, and is only
// read.
class FollowedFolder {
 public:
  // The undo checkpoint that was last found to be the newest.
  struct SeenUndo {
    std::uint64_t id = 0;
    Clock::time_point since;
  };

  FollowedFolder(ReadableFiles& files, const Path& path);

  // A text that is cheap to get, and changes with each checkpoint published or pruned, or restore.
  std::string fingerprint() const;

  // Checkpoints of other stores are passed over as long as there is one of the served store. Those
  // from before the served one may be left out, unless the trainer has gone back.
  Survey survey(const ServedVersion* served);

  // The directory that has the checkpoints at this moment.
  Path directory() const;

 private:
  ReadableFiles& files_;
  Path path_;
  SeenUndo undo_;
};

}  // namespace embank
