#pragma once

#include "actors/durability/checkpoint_writer.h"
#include "actors/recovery/recovery.h"

namespace embank {

// A restore is three tasks: verify, record and reload. The store keeps serving while the checkpoint
// is verified, and frees its rows before the new ones are loaded.
struct VerifyTask {
  WhichCheckpoint which;
  std::shared_ptr<Progress> progress;
  bool is_rollback = false;  // Ignore `which`, and take what a start would load, if anything.
};
struct RecordRestoreTask {
  bool wanted = false;  // False cancels the restore.
  History history;      // The running store's.
};
struct ReloadTask {
  Layouts layouts;
  std::shared_ptr<Progress> progress;
};

// Tells a member that the checkpoint it wrote files for was published, or has failed.
struct EndShareTask {
  std::uint64_t checkpoint = 0;
  Version version = 0;
  bool published = false;
  bool keeps_log = false;  // As in JobNews.
};

// Sent when the lead stops with no change since its newest checkpoint. It checks that the
// checkpoint is still there, and records that the next start needs no log.
struct SealTask {
  // Whether all members have joined. Until then, the lead may run on a stale copy of its log.
  bool members_agree = true;
};

struct UntagTask {
  std::string tag;
};

using CheckpointerTask = std::variant<BeginTask, SnapshotPiece, NodeFiles, EndShareTask, VerifyTask,
                                      RecordRestoreTask, ReloadTask, SealTask, UntagTask,
                                      CallPtr<ListCheckpoints>, CallPtr<ReadCheckpoint>>;

// What the checkpointer reports about a task. `kind` decides which other fields are set.
struct JobNews {
  enum class Kind : std::uint8_t {
    started,
    must_be_full,  // The increment's parent is damaged or gone, so nothing was started.
    refused,       // The request's tag cannot be given, so nothing was started.
    written,
    shared,  // A member has written its files, or has failed to.
    verified,
    recorded,
    reloaded,
    sealed,
    untagged,
  };

  Kind kind = Kind::started;
  std::optional<Error> failure;
  CheckpointInfo checkpoint;
  Stamp stamp;
  bool has_base = false;  // The newest checkpoint and its ancestors have all their files.
  bool chain_is_long = false;
  std::shared_ptr<StoreState> state;
  Clock::time_point when;
  NodeFiles share;
  std::uint64_t id = 0;  // Of the checkpoint that was written.
  // The store's own folder is away and may come back, so no node may delete its log.
  bool keeps_log = false;
  std::optional<Error> tag_failure;          // The checkpoint was written, but its tag was not.
  std::shared_ptr<const Manifest> manifest;  // Of the checkpoint that was verified.
};

// Writes, tags, verifies, lists and prunes the checkpoints in the store's folder, one job at a
// time. It waits for the disk, so its actor has a thread of its own. Failures are reported, never
// thrown.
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

  // A remote reader cannot pin a checkpoint against pruning, so each read pins it for a while.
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
  News run(const UntagTask& task);
  News run(const CallPtr<ListCheckpoints>& call);
  News run(const CallPtr<ReadCheckpoint>& call);

  template <class Step>
  News write(Step step);
  JobNews give_up(const BeginTask& task, const Error& failure);
  void warn_if_fails(const char* prefix, const std::function<void()>& work) const {
    if (const auto problem = failure_of(work)) context_.warn(concat(prefix, problem->what()));
  }
  void check_tag(const std::string& tag);
  JobNews publish();
  void tidy(const Manifest& newest, bool keeps_log);
  void prune(std::optional<CheckpointPurpose> only = {});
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
