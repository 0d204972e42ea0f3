#pragma once

#include "actors/cluster/membership.h"
#include "actors/commit/draft_owners.h"
#include "actors/commit/participant.h"
#include "actors/commit/writers.h"

namespace embank {

// The lead's side of the two-phase commit, and the one path by which a change takes a version:
//
//   1. Its parts are prepared: by the client beforehand, or here if it came whole.
//   2. The Sequencer gives it an outcome. A version becomes a Decision.
//   3. The decision goes to the log, to this node's shards, and to the members.
//   4. The call is answered once the log has the decision.
class CommitPipeline {
 public:
  // `on_decided` is called after decisions have been made, and before any of them is answered.
  CommitPipeline(const NodeState& node, Sequencer& sequencer, ShardSet& shards, WalClient& wal,
                 Participant& participant, Membership& membership, DraftOwners& drafts,
                 std::function<void()> on_decided)
      : node_(node),
        sequencer_(sequencer),
        shards_(shards),
        wal_(wal),
        participant_(participant),
        membership_(membership),
        drafts_(drafts),
        on_decided_(std::move(on_decided)) {}

  // What was learned about a change before it came here.
  struct Findings {
    // The error of a full log. It refuses any change but one that takes no version, such as
    // creating a table that exists.
    std::optional<Error> unlogged;
    std::optional<Error> refusal;     // By the shards, of a rewrite.
    std::optional<Error> unrecorded;  // The rewrite was cut short. See Proposal.
    std::vector<MovedRows> moved;     // For the decision.
    bool is_voted = false;            // All shards have prepared its rewrites.
  };

  // Takes a commit request, or a whole change.
  void submit(const CallPtr<Change>& call, Findings findings);
  void resolve(const CallPtr<Resolve>& call);

  // Keeps a call from being answered until the present version is in the log, so that nobody learns
  // of a version that a crash could still take back.
  void hold_until_logged(const std::shared_ptr<CallState>& call, bool took_version = false);
  // Answers the held calls that the log has caught up with, or all if the node has failed.
  void release_held();

  void withdraw_all(const Error& reason) { carry_out(sequencer_.withdraw_all(reason)); }
  // Has the waiting pushes with a part on that node prepared again. It may have come back with the
  // wrong data_dir, and a round with a part in each of two logs could be replayed from neither.
  void on_restart_of(NodeNumber member);
  bool has_unproposed() const { return !unproposed_.empty(); }
  // Whether no change is between its arrival and the log, but for those that wait for a round.
  // Nothing is waited for from a log that is blocked.
  bool is_quiet() const { return unproposed_.empty() && (held_.empty() || wal_.blocked()); }

  Writers& writers() { return writers_; }

  void tick(Clock::time_point now);
  Clock::time_point next_deadline() const { return sequencer_.next_deadline(); }

 private:
  // A call between its arrival and its outcome.
  struct InFlight {
    std::shared_ptr<CallState> call;
    ChangeReply* reply = nullptr;  // In the call.
    ChangeId id;
    Proposal proposal;
    bool resolves = false;
    bool is_preparing = false;
    bool is_voted = false;
    bool is_committed = false;
    std::vector<PartTicket> parts;
    std::unique_ptr<Change> commit_request;  // For the decision, unless it is a push.
    std::vector<MovedRows> moved;            // For the decision too.
    std::vector<ShardName> fenced;           // The answer waits until these have applied it.
  };

  struct Held {
    std::shared_ptr<CallState> call;
    Version version = 0;
    bool took_version = false;
  };

  InFlight& enqueue(Ticket ticket, const std::shared_ptr<CallState>& call, ChangeReply& reply,
                    const ChangeId& id);
  void claim_parts(const Change& commit_request, InFlight& flight);
  void on_vote(const Vote& vote);
  void propose_in_order(ClientId client);
  void drop_orphans();
  void carry_out(const Decisions& decisions);
  void decide(const Commit& commit);
  void answer(Ticket ticket, const Outcome& outcome);

  const NodeState& node_;
  Sequencer& sequencer_;
  ShardSet& shards_;
  WalClient& wal_;
  Participant& participant_;
  Membership& membership_;
  DraftOwners& drafts_;
  std::function<void()> on_decided_;
  std::map<Ticket, InFlight> in_flight_;
  std::map<ClientId, std::deque<Ticket>> unproposed_;  // In the order of arrival.
  std::deque<Held> held_;
  Writers writers_{node_};
};

}  // namespace embank
