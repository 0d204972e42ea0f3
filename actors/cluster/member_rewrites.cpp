#include "actors/cluster/member_rewrites.h"

namespace embank {

Proposal MemberRewrites::proposal_of(const std::optional<Change>& commit_request) const {
  return embank::proposal_of(commit_request, node_.catalog, node_.settings,
                             [this](TableSpec& spec) { return node_.context.place(spec); });
}

void MemberRewrites::on_append(const Append& append) {
  const std::optional<RewriteRequest>& request = append.rewrite;
  if (is_for_decision()) return;
  if (!request) return discard();
  if (order_ && order_->request == request->id) return void(order_->is_owed = request->owed);
  discard();
  if (!request->commit_request || request->version != node_.version()) return;
  order_ = Order{request->id, true, !request->moved.empty()};
  order_->refusal = failure_of([&] {
    std::vector<Rewrite> rewrites =
        rewrites_of(proposal_of(request->commit_request), node_.catalog);
    if (rewrites.empty()) throw invalid_argument("the change does not fit a member's tables");
    shards_.prepare(RewriteOrder{participant_.new_ticket(), std::move(rewrites), request->moved});
  });
}

void MemberRewrites::discard() {
  if (std::exchange(order_, std::nullopt)) shards_.discard_rewrites();
}

bool MemberRewrites::is_ready_for(const Proposal& proposal, const Decision& decision) {
  std::vector<Rewrite> rewrites = rewrites_of(proposal, node_.catalog);
  if (rewrites.empty()) {
    discard();  // The lead has gone on, so the rewrite was refused.
    return true;
  }
  // The lead commits a rewrite only on this node's vote for its latest request, so an order that is
  // held is that one, unless the vote was an earlier incarnation's.
  const std::optional<RewriteVote>& vote = shards_.rewrite_vote();
  if (is_for_decision() && vote && vote->refusal) throw Error(*vote->refusal);
  if (order_ && vote && !vote->refusal) {
    order_.reset();
    return true;
  }
  if (is_for_decision()) return false;
  order_ = Order();
  shards_.prepare(
      RewriteOrder{participant_.new_ticket(), std::move(rewrites), decision.moved, true});
  return false;
}

bool MemberRewrites::has_news() {
  return order_ && (order_->refusal || shards_.rewrite_vote()) &&
         !std::exchange(order_->was_told, true);
}

void MemberRewrites::inform(Heartbeat& heartbeat) {
  if (!order_ || !order_->is_owed) return;
  std::optional<RewriteVote> vote =
      order_->refusal ? RewriteVote{order_->refusal} : shards_.rewrite_vote();
  if (!vote) return;
  if (order_->has_arrivals) vote->leaving.clear();
  if (vote->leaving.empty() || order_->times_voted++ % kMessagesPerRepeat == 0)
    heartbeat.vote = {order_->request, std::move(*vote)};
}

}  // namespace embank
