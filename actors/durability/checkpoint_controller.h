#pragma once

#include "actors/cluster/membership.h"
#include "actors/durability/checkpoint_jobs.h"
#include "actors/durability/checkpointer_client.h"

namespace embank {

// Runs the lead's checkpoint jobs. It chooses between a full checkpoint and an increment, begins
// the lead's own files, has each member write its files, and passes those on to be published.
class CheckpointController {
 public:
  CheckpointController(const NodeState& node, CheckpointJobs& jobs, WalClient& wal,
                       CheckpointerClient& checkpointer, Membership& membership)
      : node_(node), jobs_(jobs), wal_(wal), checkpointer_(checkpointer), membership_(membership) {}

  void open_epoch(const std::optional<Base>& base);

  // For the job that has just become the running one. A failure is retried some time after `now`.
  void start(Clock::time_point now);
  void on_news(const JobNews& news);

  // Writes an undo checkpoint within the running job, a restore, which goes on afterwards. `done`
  // gets the failure, if any, and may be called before this returns.
  void write_undo(std::function<void(const std::optional<Error>&)> done);
  bool is_writing_undo() const { return undo_done_ != nullptr; }

  // Takes a member's files, or its failure to write them, if the running checkpoint waits for that.
  void take_files(NodeNumber node, NodeFiles files);
  void fail_member(NodeNumber node, const std::string& why);
  void inform(NodeNumber node, Append& append) const;

  // The bytes of the longest log of any node.
  std::uint64_t longest_log() const;
  // In seconds, of the newest checkpoint.
  std::optional<double> age() const;

 private:
  void begin(Clock::time_point now);
  void finish(const JobNews& news);
  void finish_job(const JobNews& news, const std::optional<Error>& failure);
  void fail(const Error& failure, Clock::time_point now);

  const NodeState& node_;
  CheckpointJobs& jobs_;
  WalClient& wal_;
  CheckpointerClient& checkpointer_;
  Membership& membership_;
  std::uint64_t begun_ = 0;
  bool next_is_full_ = true;
  bool chain_is_long_ = false;
  bool base_is_lost_ = false;     // The checkpoint that the log goes on from is damaged or gone.
  std::string created_;           // When the newest checkpoint was.
  std::optional<Marker> marker_;  // Of the running checkpoint.
  std::uint64_t published_ = 0;   // The id of this epoch's latest checkpoint.
  bool keeps_logs_ = false;       // See JobNews::keeps_log.
  std::function<void(const std::optional<Error>&)> undo_done_;
};

}  // namespace embank
