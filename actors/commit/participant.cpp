#include "actors/commit/participant.h"

namespace embank {

void Participant::open_epoch(std::vector<LoggedChange> undecided) {
  // Starting from a random number, no ticket of an earlier incarnation is given out again.
  last_ticket_ = node_.incarnation >> 2;
  parts_ = PreparedParts(last_ticket_);
  for (LoggedChange& logged : undecided) parts_.add_dormant(std::move(logged));
}

void Participant::prepare(Ticket ticket, Change change, ChangePlan plan,
                          std::shared_ptr<CallState> call, OnVote on_vote) {
  PreparedParts::Part& part = parts_.add(ticket, change);
  part.call = std::move(call);
  part.on_vote = std::move(on_vote);
  part.shards = plan.shards();
  part.unanswered = part.shards.size() + (wal_.logs_changes() ? 1 : 0);
  // From here on the shards and the log hold the payload, and free it as soon as they are done.
  wal_.log_change(ticket, std::move(change));
  shards_.prepare(std::move(plan));
  if (part.unanswered == 0) vote(part);
}

void Participant::prepare_for_client(const CallPtr<Change>& call, std::optional<Error> full_log) {
  const StoreSettings& settings = node_.settings;
  Change change = std::exchange(call->request, {});
  const Ticket ticket = new_ticket();
  ChangePlan plan = plan_change(ticket, change, node_.catalog, settings);
  if (plan.proposal.refusal) return call->finish_part(plan.proposal.refusal);
  // By the time of the commit request, a table's name may belong to another table.
  if (std::ranges::any_of(change.tables(), [](auto& part) { return part.table.id == 0; })) {
    return call->finish_part(invalid_argument("a part must give the ids of its tables"));
  }
  if (full_log) return call->finish_part(std::move(full_log));

  const std::uint64_t digest =
      Sealer::with_dense(Sealer::digest(change), change, settings.cluster, settings.node);
  prepare(ticket, std::move(change), std::move(plan), call, [this, call, digest](const Vote& vote) {
    std::optional<Error> refusal = vote.refusal ? vote.refusal : vote.unlogged;
    if (refusal && refusal->kind() == ErrorKind::out_of_capacity) {
      refusal = Error(refusal->kind(), node_.named(refusal->what()));
    }
    if (refusal || call->abandoned()) {
      discard(vote.ticket);  // Nobody has its ticket yet, so this needs no word from the lead.
    } else {
      parts_.find(vote.ticket)->digest = digest;
      call->reply.ticket = {node_.settings.node, vote.ticket, seal(vote.ticket, digest)};
    }
    call->finish_part(std::move(refusal));
  });
}

std::uint64_t Participant::seal(Ticket ticket, std::uint64_t digest) const {
  return Sealer(node_.incarnation, node_.epoch()).seal(ticket, digest);
}

void Participant::on_prepared(const Prepared& prepared) {
  PreparedParts::Part* const part = parts_.find(prepared.ticket);
  if (part == nullptr || !part->call) return;  // It was refused without waiting for this answer.
  std::optional<Error>& refusal = prepared.by_log ? part->vote.unlogged : part->vote.refusal;
  if (!refusal) refusal = prepared.refusal;
  if (--part->unanswered == 0) vote(*part);
}

// The listener may free the part, so nothing of it is used once that has been called.
void Participant::vote(PreparedParts::Part& part) {
  part.call = nullptr;
  const Vote vote = std::move(part.vote);
  std::exchange(part.on_vote, nullptr)(vote);
}

void Participant::refuse_unanswered(const Error& reason) {
  for (const Ticket ticket : parts_.unanswered()) {
    PreparedParts::Part& part = *parts_.find(ticket);
    part.vote.refusal = reason;
    vote(part);
  }
}

void Participant::refuse_for_restore() {
  refuse_unanswered({ErrorKind::outdated, node_.describe_self() + " is being restored"});
}

void Participant::refuse_overdue() {
  for (const Ticket ticket : parts_.unanswered()) {
    PreparedParts::Part& part = *parts_.find(ticket);
    if (!wal_.is_overdue(*part.call)) continue;
    part.vote.unlogged = wal_.overdue_error(ErrorKind::unavailable);
    vote(part);
  }
}

void Participant::apply(const Commit& commit, const std::shared_ptr<const Decision>& decision) {
  wal_.log_decision(decision);
  TicketsByShard prepared;
  for (const PartTicket& own : decision->parts) {
    if (own.node != node_.settings.node) continue;
    for (const ShardName& shard : parts_.take(own.number).shards) {
      prepared[shard].push_back(own.number);
    }
  }
  shards_.apply(commit, std::move(prepared));
}

void Participant::discard(Ticket ticket) {
  for (const ShardName& shard : parts_.take(ticket).shards) shards_.discard(shard, ticket);
  wal_.log_discard(ticket);
}

bool Participant::revive(Ticket ticket) {
  PreparedParts::Part* const part = parts_.find(ticket);
  if (part == nullptr || !part->dormant) return part != nullptr;
  ChangePlan plan =
      plan_change(ticket, *std::exchange(part->dormant, {}), node_.catalog, node_.settings);
  if (plan.proposal.refusal) return false;
  part->shards = plan.shards();
  plan.mark_committed();
  shards_.prepare(std::move(plan));
  return true;
}

std::optional<Error> Participant::renew(const PartTicket& ticket, bool others_wait) {
  PreparedParts::Part* const part = parts_.find(ticket.number);
  if (part == nullptr || ticket.seal != seal(ticket.number, part->digest)) {
    return Error(ErrorKind::outdated, node_.describe_self() + " no longer holds that part");
  }
  part->renew_lease();
  if (!others_wait) return std::nullopt;
  return Error(ErrorKind::out_of_capacity, node_.named("other parts wait for its room"));
}

bool Participant::has_room_for(const Change& part) const {
  return parts_.has_room_for(part, node_.settings.max_prepared_bytes,
                             node_.settings.training.grads_to_wait);
}

}  // namespace embank
