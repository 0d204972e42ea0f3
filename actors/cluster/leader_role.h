#pragma once

#include <set>

#include "actors/commit/rewrite_controller.h"
#include "actors/durability/checkpoint_controller.h"
#include "actors/durability/restore_controller.h"
#include "actors/role.h"

namespace embank {

// What the lead does, whether or not it has members: it commits changes, and runs rewrites,
// checkpoints and restores, each through a class of its own. This class hears the members'
// heartbeats, sends them its decisions, and has the cluster go back when one of them has lost
// changes.
class LeaderRole final : public Role {
 public:
  LeaderRole(const NodeState& node, Runtime& runtime, Sequencer& sequencer, ShardSet& shards,
             WalClient& wal, Participant& participant, CheckpointerClient& checkpointer);

  CommitPipeline& pipeline() { return pipeline_; }
  // Takes a commit request or a whole change, as CommitPipeline::submit() does.
  void submit(const CallPtr<Change>& call, std::optional<Error> unlogged = std::nullopt);

  void open_epoch(StoreState& state) override;
  Pause pause(const Change* commit) const override;
  std::string explain(Pause pause) const override;
  std::optional<Error> check_history(Stamp seen) const override {
    return node_.rollback_since(seen);
  }
  bool is_replacing_store() const override {
    return restores_.step() == RestoreController::Step::replacing;
  }
  std::string checkpoint_error() const override {
    return jobs_.failure() ? jobs_.failure()->what() : "";
  }
  void describe(Description& description) const override;
  void submit(const CallPtr<JobRequest>& call) override { jobs_.submit(call); }
  void on_peer(const PeerEvent& event) override;
  void on_news(const JobNews& news) override;
  void on_logged(bool log_was_lost) override;
  void tick(Clock::time_point now) override;
  Clock::time_point next_deadline() const override {
    return std::min({pipeline_.next_deadline(), jobs_.next_deadline(), rewrites_.next_deadline(),
                     drafts_.next_deadline(), restores_.next_deadline()});
  }
  void beat() override;
  void settle() override;
  void start_work() override;

 private:
  bool has_members() const { return !membership_.others().empty(); }
  Membership::Status status() const;
  Pause wait_of_commit(const Change& change) const;
  void accept(NodeNumber node, Heartbeat heartbeat);
  void send_appends();
  void watch_members();
  void go_back_for(NodeNumber straggler);
  void note_comings_and_goings();
  void create_configured_tables();
  void queue_own(Operation operation, std::function<void(const Error&)> on_error);
  void submit_own_changes();

  const NodeState& node_;
  Runtime& runtime_;
  WalClient& wal_;
  Participant& participant_;
  Membership membership_{node_.settings};
  DraftOwners drafts_{node_};
  CommitPipeline pipeline_;
  RewriteController rewrites_;
  CheckpointJobs jobs_{node_.settings.storage};
  CheckpointController checkpoints_;
  RestoreController restores_;
  std::deque<CallPtr<Change>> own_changes_;  // The lead's own, which wait as a client's would.
  Clock::time_point now_;                    // At the latest tick.

  // A lead that starts gives its members this long to join, before it serves without them.
  std::uint32_t beats_of_grace_ = has_members() ? std::chrono::milliseconds(750) / kHeartbeat : 0;
  // It may have lost what its members have, so it serves only once it has met them all.
  bool awaits_all_ = false;
  bool all_have_joined_ = false;
  bool must_go_back_ = false;
  bool has_news_of_job_ = false;  // In this event, so a call that begins now has waited for a job.
  bool has_refused_to_lead_ = false;
  bool tables_are_due_ = true;  // Those of the configuration are still to be created.
  Version replayed_to_ = 0;     // The version at which the epoch opened.
  std::set<NodeNumber> reported_down_;
};

}  // namespace embank
