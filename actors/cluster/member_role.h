#pragma once

#include "actors/cluster/member_checkpoints.h"
#include "actors/cluster/member_rewrites.h"
#include "actors/role.h"

namespace embank {

// The role of a node that does not lead. It sends the lead its state in heartbeats, and applies the
// decisions in the lead's appends, in order, to its own copy of the sequencer.
class MemberRole final : public Role {
 public:
  MemberRole(NodeState& node, Runtime& runtime, Sequencer& sequencer, ShardSet& shards,
             WalClient& wal, Participant& participant, CheckpointerClient& checkpointer)
      : node_(node),
        runtime_(runtime),
        sequencer_(sequencer),
        wal_(wal),
        participant_(participant),
        checkpointer_(checkpointer),
        checkpoints_(node, runtime, shards, wal, checkpointer),
        rewrites_(node, shards, participant) {}

  void open_epoch(StoreState& state) override;
  Pause pause(const Change* commit) const override;
  std::string explain(Pause pause) const override;
  std::optional<Error> check_history(Stamp seen) const override;
  bool is_replacing_store() const override { return is_reloading_; }
  std::string checkpoint_error() const override { return checkpoints_.error(); }
  void describe(Description& description) const override;
  // A member gets only the job that closes the store. It asks the lead for a checkpoint, and
  // leaves.
  void submit(const CallPtr<JobRequest>& call) override;
  void on_peer(const PeerEvent& event) override;
  void on_news(const JobNews& news) override;
  void on_logged(bool log_was_lost) override {
    if (log_was_lost) send_heartbeat();
  }
  void tick(Clock::time_point /*now*/) override { checkpoints_.watch_disk(); }
  void beat() override;
  void settle() override;

 private:
  void send_heartbeat(std::vector<Ticket> expired = {});
  bool is_newest(const Append& append);
  void on_append(const Append& append);
  void follow(const Append& append);
  bool apply(const std::shared_ptr<const Decision>& decision);
  void leave();

  NodeState& node_;
  Runtime& runtime_;
  Sequencer& sequencer_;
  WalClient& wal_;
  Participant& participant_;
  CheckpointerClient& checkpointer_;
  MemberCheckpoints checkpoints_;
  MemberRewrites rewrites_;

  // These five tell the newest append from one that was delayed, or is from a replaced lead.
  std::uint64_t lead_epoch_ = 0;
  std::uint64_t last_append_ = 0;
  std::uint64_t nonce_ = 0;
  std::uint64_t heartbeats_ = 0;
  std::uint64_t heartbeats_at_switch_ = 0;  // When it first heard of that epoch.

  std::uint64_t silent_beats_ = 0;
  Version reported_ = 0;  // What the latest heartbeat said was logged.
  bool has_joined_ = false;
  bool has_served_ = false;
  bool has_lost_part_ = false;
  bool has_missed_append_ = false;
  bool is_reloading_ = false;
  std::uint64_t reloaded_for_ = 0;  // The id of the lead's order.
  std::string reason_;              // Why the lead does not let it in.
  CallPtr<JobRequest> leaving_;
};

}  // namespace embank
