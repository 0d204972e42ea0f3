// What every coordinator of a cluster does: it prepares parts, and applies the lead's decisions.
#include "actors/coordinator.h"

namespace embank {

void Coordinator::resume_in_cluster(StoreState& state) {
  // So that no ticket of an earlier incarnation is given out again.
  last_ticket_ = incarnation_ >> 2;
  parts_ = PreparedParts(last_ticket_);
  for (LoggedChange& logged : state.undecided) parts_.add_dormant(std::move(logged));
  leads() ? resume_as_lead(state) : resume_as_member(state);
}

std::optional<Error> Coordinator::misdirected(const AnyCall& call) const {
  const NodeRank node_rank = settings_.node_rank();
  const NodeRank& expected = state_of(call).node_rank;
  if (expected.nodes != 0 && expected != node_rank) {
    return Error(ErrorKind::outdated, concat("node ", quote(settings_.node_name),
                                             " has another place than this client knows of"));
  }
  if (node_rank.is_alone()) return std::nullopt;
  const auto* const change = std::get_if<CallPtr<Change>>(&call);
  if (change != nullptr && (*change)->request.portion == Portion::whole) {
    return invalid_argument("a routed change must be a part or an outline");
  }
  const bool for_any_node = is_part(call) || std::holds_alternative<CallPtr<Describe>>(call) ||
                            std::holds_alternative<CallPtr<Read>>(call) ||
                            std::holds_alternative<CallPtr<Scan>>(call) ||
                            std::holds_alternative<CallPtr<ReadDense>>(call);
  if (for_any_node || leads()) return std::nullopt;
  return invalid_argument("this call is for the lead, ",
                          settings_.cluster.describe(settings_.cluster.lead()));
}

bool Coordinator::is_part(const AnyCall& call) {
  const auto* const change = std::get_if<CallPtr<Change>>(&call);
  return change != nullptr && (*change)->request.portion == Portion::part;
}

bool Coordinator::is_renewal(const AnyCall& call) {
  return is_part(call) && !std::get<CallPtr<Change>>(call)->request.parts.empty();
}

bool Coordinator::lacks_room_for(const AnyCall& call) const {
  return is_part(call) &&
         !parts_.has_room_for(std::get<CallPtr<Change>>(call)->request,
                              settings_.max_prepared_bytes, settings_.training.grads_to_wait);
}

void Coordinator::renew_part(const CallPtr<Change>& call) {
  const PartTicket& ticket = call->request.parts.front();
  PreparedParts::Part* const part = parts_.find(ticket.number);
  const Sealer sealer(incarnation_, history_.current());
  if (part == nullptr || ticket.seal != sealer.seal(ticket.number, part->digest)) {
    return call->finish_part(
        Error(ErrorKind::outdated, describe_self() + " no longer holds that part"));
  }
  part->renew_lease();
  if (std::ranges::none_of(paused_, [this](const AnyCall& each) { return lacks_room_for(each); }))
    return call->finish_part();
  call->finish_part(
      Error(ErrorKind::out_of_capacity, describe_self() + ": other parts wait for its room"));
}

void Coordinator::prepare_part(const CallPtr<Change>& call) {
  const Ticket ticket = ++last_ticket_;
  Change request = std::exchange(call->request, {});
  ChangePlan plan = plan_change(ticket, request, catalog(), settings_);
  if (plan.proposal.refusal) return call->finish_part(plan.proposal.refusal);
  // By the time of its commit request, the name alone may be another table's.
  if (std::ranges::any_of(request.tables(),
                          [](const TablePart& each) { return each.table.id == 0; })) {
    return call->finish_part(invalid_argument("a part must give the ids of its tables"));
  }
  if (log_is_full()) return call->finish_part(full_log_error());

  PreparedParts::Part& part = parts_.add(ticket, request);
  part.call = call;
  part.digest =
      Sealer::with_dense(Sealer::digest(request), request, settings_.cluster, settings_.node);
  part.shards = plan.shards();
  part.unanswered = part.shards.size() + (logs_changes() ? 1 : 0);
  if (logs_changes()) send_to_log(ticket, std::move(request));
  send_to_shards(std::move(plan));
  if (part.unanswered == 0) answer_part(ticket);
}

void Coordinator::on_part_prepared(const Prepared& prepared) {
  PreparedParts::Part* const part = parts_.find(prepared.ticket);
  if (part == nullptr || !part->call) return;
  if (!part->refusal) part->refusal = prepared.refusal;
  if (--part->unanswered == 0) answer_part(prepared.ticket);
}

void Coordinator::answer_part(Ticket ticket) {
  PreparedParts::Part& part = *parts_.find(ticket);
  const CallPtr<Change> call = std::exchange(part.call, nullptr);
  std::optional<Error> refusal = part.refusal;
  if (refusal && refusal->kind() == ErrorKind::out_of_capacity) {
    refusal = Error(refusal->kind(), concat(describe_self(), ": ", refusal->what()));
  }
  // Nobody has its ticket yet, so this needs no word from the lead.
  if (refusal || call->abandoned()) {
    free_part(ticket);
  } else {
    const Sealer sealer(incarnation_, history_.current());
    call->reply.ticket = {settings_.node, ticket, sealer.seal(ticket, part.digest)};
  }
  call->finish_part(std::move(refusal));
}

void Coordinator::refuse_unanswered_parts(const Error& reason) {
  for (const Ticket ticket : parts_.unanswered()) {
    parts_.find(ticket)->refusal = reason;
    answer_part(ticket);
  }
}

void Coordinator::free_part(Ticket ticket) {
  for (const ShardName& shard : parts_.take(ticket).shards) send_to(shard, DiscardTask{ticket});
  if (logs_changes()) to_log(DiscardTask{ticket});
}

void Coordinator::apply(const Commit& commit, const std::shared_ptr<const Decision>& decision) {
  if (logs_changes()) {
    log_bytes_ += kRecordsOverhead + sizeof(TableSteps::value_type) * decision->steps.size();
    unsent_decisions_.push_back(decision);
  }
  std::map<ShardName, std::vector<Ticket>> prepared;
  for (const PartTicket& own : decision->parts) {
    if (own.node != settings_.node) continue;
    for (const ShardName& shard : parts_.take(own.number).shards) {
      prepared[shard].push_back(own.number);
    }
  }
  apply_to_shards(commit, std::move(prepared));
}

void Coordinator::say_ready() {
  if (!std::exchange(said_ready_, true)) cluster_->ready();
}

void Coordinator::on_peer(const PeerEvent& event) {
  if (leads()) {
    on_member_event(event);
  } else {
    on_lead_event(event);
  }
  advance();
}

void Coordinator::beat_if_due(Clock::time_point now) {
  if (now < next_beat_) return;
  next_beat_ = now + kHeartbeat;
  leads() ? beat_as_lead() : send_heartbeat(parts_.beat());
  ++member_.silent_beats;
  if (log_blocked_ && restore_step_ == RestoreStep::none) to_log(DecisionBatch());
}

}  // namespace embank
