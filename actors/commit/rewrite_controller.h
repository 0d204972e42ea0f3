#pragma once

#include "actors/commit/commit_pipeline.h"

namespace embank {

// The lead's side of a change that rewrites tables (see Rewrite). Such a change has no parts for a
// client to prepare, so the lead runs the first phase itself, one change at a time:
//
//   1. The changes in flight get their outcomes. From here on, all others wait.
//   2. Every node's shards check the change and reserve room for it, and the node votes.
//   3. If rows must move between nodes, all vote again, now with the rows that they would get.
//   4. The change goes to the CommitPipeline, with a refusal if there was one.
class RewriteController {
 public:
  RewriteController(const NodeState& node, ShardSet& shards, Participant& participant,
                    Membership& membership, CommitPipeline& pipeline)
      : node_(node),
        shards_(shards),
        participant_(participant),
        membership_(membership),
        pipeline_(pipeline) {}

  bool is_needed_for(const Change& change) const;
  // While this holds, no other change may be submitted, and no checkpoint or restore may begin.
  bool is_active() const { return step_ != Step::none; }

  // A call that `has_waited` for a checkpoint has used up some of its time, and may get more.
  void begin(CallPtr<Change> call, bool has_waited);
  // After every event: takes the next step, if what it waited for has happened.
  void advance();

  void inform(NodeNumber node, Append& append);
  void take_vote(NodeNumber node, const MemberVote& vote);
  void on_restart_of(NodeNumber member);

  void tick(Clock::time_point now);
  Clock::time_point next_deadline() const {
    return call_ ? call_->deadline : Clock::time_point::max();
  }

 private:
  enum class Step : std::uint8_t { none, quieting, voting, committing };

  std::vector<Rewrite> rewrites_for(const Change& change) const;
  std::optional<Error> conflict_with_trainer(const Rewrite& rewrite) const;
  void ask_for_votes(std::vector<MovedRows> moved);
  void count_votes();
  void submit(CommitPipeline::Findings findings);
  void tell_members();

  const NodeState& node_;
  ShardSet& shards_;
  Participant& participant_;
  Membership& membership_;
  CommitPipeline& pipeline_;
  Step step_ = Step::none;
  bool has_waited_ = false;
  CallPtr<Change> call_;  // Until it is submitted.
  std::optional<RewriteRequest> request_;
  std::uint64_t requests_ = 0;
  std::map<NodeNumber, RewriteVote> votes_;
  std::map<NodeNumber, std::uint32_t> times_asked_;
};

}  // namespace embank
