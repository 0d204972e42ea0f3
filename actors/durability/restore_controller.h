#pragma once

#include "actors/commit/commit_pipeline.h"
#include "actors/durability/checkpoint_jobs.h"
#include "actors/durability/checkpointer_client.h"

namespace embank {

// Runs the lead's restore jobs: those that a user asks for, and rollbacks, by which a cluster goes
// back to its newest checkpoint for a node that has lost changes.
class RestoreController {
 public:
  enum class Step : std::uint8_t {
    none,       // Or the checkpoint is being checked, while the store serves on.
    quieting,   // New calls wait, and changes in flight reach the log.
    probing,    // The log is asked whether it could begin the restored store's segment.
    replacing,  // The restore is recorded in the folder, and the store is loaded anew.
    rejoining,  // The lead serves, but the job is not done until the members have reloaded too.
  };

  RestoreController(const NodeState& node, CheckpointJobs& jobs, WalClient& wal,
                    CheckpointerClient& checkpointer, Participant& participant,
                    CommitPipeline& pipeline)
      : node_(node),
        jobs_(jobs),
        wal_(wal),
        checkpointer_(checkpointer),
        participant_(participant),
        pipeline_(pipeline) {}

  Step step() const { return step_; }
  bool pauses_calls() const { return step_ != Step::none && step_ != Step::rejoining; }

  // For the job that has just become the running one.
  void start();
  void on_news(const JobNews& news);
  // After every event: takes the next step, if what it waited for has happened.
  void advance(bool members_are_settled);

  // After a rollback has failed, the next is put off for some heartbeats.
  bool may_roll_back() const { return beats_until_rollback_ == 0; }
  void beat() { beats_until_rollback_ -= std::min(beats_until_rollback_, 1U); }

 private:
  void record();
  void replace();
  void finish(std::optional<Error> failure);

  const NodeState& node_;
  CheckpointJobs& jobs_;
  WalClient& wal_;
  CheckpointerClient& checkpointer_;
  Participant& participant_;
  CommitPipeline& pipeline_;
  Step step_ = Step::none;
  Stamp target_;
  std::uint32_t beats_until_rollback_ = 0;
};

}  // namespace embank
