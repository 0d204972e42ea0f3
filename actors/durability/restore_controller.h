#pragma once

#include "actors/commit/commit_pipeline.h"
#include "actors/durability/checkpoint_controller.h"
#include "actors/durability/restore_guard.h"

namespace embank {

// Runs the lead's restore jobs: those that a user asks for, and rollbacks, by which a cluster goes
// back to its newest checkpoint for a node that has lost changes.
class RestoreController {
 public:
  enum class Step : std::uint8_t {
    none,       // Or the checkpoint is being checked, while the store serves on.
    guarding,   // The store serves on, while it turns out whether another job is still there.
    quieting,   // New calls wait, and changes in flight reach the log.
    probing,    // The log is asked whether it could begin the restored store's segment.
    keeping,    // An undo checkpoint is being written. Then the two steps before come again.
    replacing,  // The restore is recorded in the folder, and the store is loaded anew.
    rejoining,  // The lead serves, but the job is not done until the members have reloaded too.
  };

  RestoreController(const NodeState& node, CheckpointJobs& jobs, WalClient& wal,
                    CheckpointerClient& checkpointer, Participant& participant,
                    CommitPipeline& pipeline, CheckpointController& checkpoints)
      : node_(node),
        jobs_(jobs),
        wal_(wal),
        checkpointer_(checkpointer),
        participant_(participant),
        pipeline_(pipeline),
        checkpoints_(checkpoints) {}

  Step step() const { return step_; }
  bool pauses_calls() const { return step_ > Step::guarding && step_ != Step::rejoining; }

  // For the job that has just become the running one.
  void start();
  void on_news(const JobNews& news);
  // After every event: takes the next step, if what it waited for has happened.
  void advance(bool members_are_settled);
  // `serves` says whether clients' calls are taken now.
  void tick(Clock::time_point now, bool serves);
  Clock::time_point next_deadline() const;

  // After a rollback has failed, the next is put off for some heartbeats.
  bool may_roll_back() const { return beats_until_rollback_ == 0; }
  void beat() { beats_until_rollback_ -= std::min(beats_until_rollback_, 1U); }

 private:
  // How long a client that has just ended may still seem connected, and how long one that has
  // waited through a restart of the lead may take to come back.
  static constexpr auto kTimeToSettle = std::chrono::seconds(1);
  // By then, the node has closed the connections of a host that has vanished.
  static constexpr std::chrono::milliseconds kMostSilence = std::chrono::seconds(20);

  void wait_for_guard();
  void record();
  bool would_lose_state();
  void keep_state();
  void replace();
  void finish(std::optional<Error> failure);

  const NodeState& node_;
  CheckpointJobs& jobs_;
  WalClient& wal_;
  CheckpointerClient& checkpointer_;
  Participant& participant_;
  CommitPipeline& pipeline_;
  CheckpointController& checkpoints_;
  Step step_ = Step::none;
  Stamp target_;
  bool newest_is_whole_ = false;  // Whether the newest checkpoint has all its files.
  bool gives_state_up_ = false;   // The restore is forced, and its undo checkpoint has failed.
  Author caller_;
  bool is_embedded_ = false;                         // If so, no other client can be on its way.
  std::optional<RestoreGuard> guard_;                // None for a restore that is forced.
  std::optional<Clock::time_point> now_;             // At the latest tick.
  std::optional<Clock::time_point> guarding_since_;  // Set by the first tick in that step.
  std::optional<Clock::time_point> serving_since_;
  Version first_version_ = 0;  // The store's version then.
  std::uint32_t beats_until_rollback_ = 0;
};

}  // namespace embank
