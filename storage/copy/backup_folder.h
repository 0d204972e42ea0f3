#pragma once

#include <set>

#include "storage/copy/checkpoint_copy.h"
#include "storage/copy/copy_plan.h"

namespace embank {

// A folder that copies of one store's checkpoints go to. At every moment, followers and other
// readers find only whole checkpoints in it. For one thread.
class BackupFolder {
 public:
  struct Options {
    CopyTuning tuning;
    // How many checkpoints of each kind stay, as in a store. Without it nothing is ever deleted,
    // not even a tag.
    std::optional<std::size_t> keep;
    std::function<void(const StoredCheckpoint&, const Path& copy, CopiedCheckpoint)> on_copied;
    std::function<void(const std::string&)> warn;
  };

  BackupFolder(std::shared_ptr<FileSystem> files, Path folder, Options options);

  // Throws invalid_argument if the path is a data directory, a store's own folder, a checkpoint, or
  // would be taken for a part of one.
  void check_place() const;

  // Brings the folder up to the plan, and gives the directory of the plan's newest checkpoint. It
  // first waits for any other copy into the folder. A checkpoint that an earlier call has verified
  // is not read again. If a save or a tagged checkpoint fails, the rest is copied before that is
  // thrown. Another store's checkpoint, or another under the same name, is invalid_argument.
  Path update(const CopyPlan& plan, Progress& progress);

  // The size of the checkpoints that the last update left in the folder.
  std::uint64_t bytes() const;

 private:
  struct Held {
    std::uint64_t id = 0;
    std::uint64_t store = 0;
    std::uint64_t serial = 0;
    std::uint64_t bytes = 0;
  };
  // The checkpoint that readers of the folder must take for the newest.
  struct Head {
    std::uint64_t id = 0;
    std::uint64_t serial = 0;
    Stamp stamp;
    History history;
  };

  std::shared_ptr<void> await_lock(Progress& progress) const;
  void survey();
  void check_store(const StoredCheckpoint& newest) const;
  std::string name_for(const StoredCheckpoint& checkpoint) const;
  bool is_verified(const StoredCheckpoint& checkpoint) const;
  void copy_chain(const CheckpointChain& chain, const Head* head, Progress& progress);
  Head settle_head(const CopyPlan& plan);
  void write_head(Head head, std::uint64_t last_serial) const;
  void copy_tags(const CopyPlan& plan, bool is_outdated) const;
  void remove_partial(const std::set<std::string>& spared) const;

  std::shared_ptr<FileSystem> files_;
  Path folder_;
  Options options_;
  std::map<std::string, Held> held_;  // By directory. Each manifest is read once.
  std::set<std::uint64_t> verified_;
};

}  // namespace embank
