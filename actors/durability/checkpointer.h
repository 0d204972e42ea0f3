#pragma once

#include "actors/durability/checkpoint_writer.h"
#include "actors/durability/recovery.h"

namespace embank {

// A restore has three steps, so that the store serves on while the checkpoint is checked, and is
// freed before it is loaded.
struct VerifyTask {
  WhichCheckpoint which;
  std::shared_ptr<Progress> progress;
  bool is_rollback = false;  // To where a start would begin, even if that is the empty store.
};
struct RecordRestoreTask {
  bool wanted = false;
  History history;  // The running store's.
};
struct ReloadTask {
  Layouts layouts;
  std::shared_ptr<Progress> progress;
};

// For a member: the checkpoint that it wrote a share of is over.
struct EndShareTask {
  std::uint64_t checkpoint = 0;
  Version version = 0;
  bool published = false;
  bool keeps_log = false;  // As in JobNews.
};

// For the lead as it stops, if nothing has changed since the newest checkpoint: see that this is
// still there, and note that no log goes on from it.
struct SealTask {
  // Until they all have joined, this may be an old copy of the lead's log, and the real one ahead.
  bool members_agree = true;
};

using CheckpointerTask =
    std::variant<BeginTask, SnapshotPiece, NodeFiles, EndShareTask, VerifyTask, RecordRestoreTask,
                 ReloadTask, SealTask, CallPtr<ListCheckpoints>, CallPtr<ReadCheckpoint>>;

// How a job goes.
struct JobNews {
  enum class Kind : std::uint8_t {
    started,
    must_be_full,  // The base is damaged or gone, so nothing was started.
    written,
    shared,  // A member has written its share, or failed to.
    verified,
    recorded,
    reloaded,
    sealed,
  };

  Kind kind = Kind::started;
  std::optional<Error> failure;
  CheckpointInfo checkpoint;
  Stamp stamp;
  bool next_is_full = false;
  std::shared_ptr<StoreState> state;
  Clock::time_point when;
  NodeFiles share;
  std::uint64_t id = 0;  // Of the checkpoint that was written.
  // The checkpoint lies in a stand-in for the store's folder, so no node may delete its log.
  bool keeps_log = false;
};

// Does all that touches the folder of checkpoints, one job at a time. It waits for the disk, so its
// actor has a thread of its own. No call throws.
class Checkpointer {
 public:
  Checkpointer(const NodeContext& context, const StoreState& state)
      : context_(context),
        own_folder_(state.folder),
        store_(state.store),
        log_id_(state.log_id),
        base_(state.base),
        carried_(state.carried) {}

  std::optional<JobNews> handle(const CheckpointerTask& task, Clock::time_point now);

 private:
  using News = std::optional<JobNews>;

  // A remote reader cannot hold a pin, so each read holds one for a while.
  struct Lease {
    std::shared_ptr<void> pin;
    Clock::time_point until;
  };

  News run(const BeginTask& task);
  News run(const SnapshotPiece& piece);
  News run(const NodeFiles& share);
  News run(const EndShareTask& task);
  News run(const VerifyTask& task);
  News run(const RecordRestoreTask& task);
  News run(const ReloadTask& task);
  News run(const SealTask& task);
  News run(const CallPtr<ListCheckpoints>& call);
  News run(const CallPtr<ReadCheckpoint>& call);

  template <class Step>
  News write(Step step);
  JobNews give_up(const BeginTask& task, const Error& failure);
  JobNews publish();
  void tidy(const Manifest& newest, bool keeps_log);
  void delete_log_before(std::uint64_t segment) const;
  CheckpointFolder folder() {
    return {*context_.files, context_.checkpoints(), StoreIdentity{store_, "this one"},
            &manifests_};
  }
  CheckpointChain chain_at(const Path& directory) {
    return {context_.files, directory, &manifests_};
  }

  const NodeContext& context_;
  std::shared_ptr<OwnFolder> own_folder_;
  ManifestCache manifests_;
  std::uint64_t store_;
  std::uint64_t log_id_;
  std::optional<Base> base_;
  Extra carried_;
  std::optional<CheckpointWriter> writer_;
  std::optional<CheckpointChain> verified_;
  std::map<std::string, Lease> leases_;
  std::uint64_t log_segment_of_share_ = 0;
  Clock::time_point now_;
};

}  // namespace embank
