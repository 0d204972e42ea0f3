#pragma once

#include "actors/cluster/peer_messages.h"
#include "actors/commit/participant.h"

namespace embank {

// A member's side of a change that rewrites tables: see RewriteController. It has the shards
// prepare what the lead asks for, and gives the vote for the heartbeats.
class MemberRewrites {
 public:
  MemberRewrites(const NodeState& node, ShardSet& shards, Participant& participant)
      : node_(node), shards_(shards), participant_(participant) {}

  // Throws invalid_argument if the lead's request does not fit this node's tables.
  Proposal proposal_of(const std::optional<Change>& commit_request) const;

  // Call it after the append's decisions have been applied.
  void on_append(const Append& append);
  void discard();

  // Whether the decision can be applied now. A member that was restarted after its vote has nothing
  // prepared. It then begins to prepare, and is catching up until its shards are ready. Throws if
  // they cannot be.
  bool is_ready_for(const Proposal& proposal, const Decision& decision);
  bool is_for_decision() const { return order_ && order_->request == 0; }
  bool is_catching_up() const { return is_for_decision() && !shards_.rewrite_vote(); }

  // True once, when the shards have answered.
  bool has_news();
  void inform(Heartbeat& heartbeat);

 private:
  struct Order {
    std::uint64_t request = 0;  // 0 if it is for a decision.
    bool is_owed = false;
    bool has_arrivals = false;  // If so, the lead has this node's leaving rows already.
    bool was_told = false;
    std::uint32_t times_voted = 0;
    std::optional<Error> refusal;  // Set if the shards were not even asked.
  };

  const NodeState& node_;
  ShardSet& shards_;
  Participant& participant_;
  std::optional<Order> order_;
};

}  // namespace embank
