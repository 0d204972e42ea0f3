#include "actors/commit/commit_pipeline.h"

#include "core/training/adoption.h"

namespace embank {
namespace {

// A larger change is answered only once it is applied, so that its client does not fill a second
// buffer while the first is still held.
constexpr std::uint64_t kLargeChangeBytes = std::uint64_t{16} << 20;

std::optional<Error> stale_table_id(const Change& change, const Catalog& catalog) {
  for (const TablePart& part : change.tables()) {
    const Catalog::Entry* const heir = catalog.find(part.table.name);
    if (heir == nullptr || part.table.id == 0 || part.table.id >= heir->info.id) continue;
    if (auto stale = failure_of([&] { catalog.draft_or_table(part.table); })) return stale;
  }
  return std::nullopt;
}

}  // namespace

CommitPipeline::InFlight& CommitPipeline::enqueue(Ticket ticket,
                                                  const std::shared_ptr<CallState>& call,
                                                  ChangeReply& reply, const ChangeId& id) {
  if (call->seen.epoch != 0 && call->seen.epoch != node_.epoch()) sequencer_.readmit(id.client);
  unproposed_[id.client].push_back(ticket);
  InFlight& flight = in_flight_[ticket];
  flight.call = call;
  flight.reply = &reply;
  flight.id = id;
  return flight;
}

void CommitPipeline::submit(const CallPtr<Change>& call, Findings findings) {
  const Ticket ticket = participant_.new_ticket();
  Change change = std::exchange(call->request, {});
  ChangePlan plan = plan_change(ticket, change, node_.catalog, node_.settings);
  InFlight& flight = enqueue(ticket, call, call->reply, change.id);
  flight.proposal = std::move(plan.proposal);
  // A table's mark comes from the ids of its changes, so one without a client must be unique too.
  if (change.id.client == 0)
    flight.proposal.id.sequence = flight.id.sequence = derive_key(node_.epoch(), ticket);
  flight.proposal.deadline = call->deadline;
  flight.proposal.unlogged = std::move(findings.unlogged);
  if (change.kind() != ChangeKind::push) {
    flight.commit_request = std::make_unique<Change>(commit_request_of(change));
    flight.moved = std::move(findings.moved);
    flight.is_voted = findings.is_voted;
    if (findings.refusal) flight.proposal.refusal = std::move(findings.refusal);
    flight.proposal.unrecorded = std::move(findings.unrecorded);
    for (const TablePart& part : change.tables()) drafts_.note(part.table.id, *call);
  }
  if (change.portion == Portion::commit_request) {
    claim_parts(change, flight);
  } else if (!flight.proposal.refusal && !flight.proposal.unlogged && !flight.proposal.unrecorded) {
    flight.is_preparing = true;
    flight.parts = {{node_.settings.node, ticket}};
    if (host_bytes(change) > kLargeChangeBytes) flight.fenced = plan.shards();
    return participant_.prepare(ticket, std::move(change), std::move(plan), call,
                                [this](const Vote& vote) { on_vote(vote); });
  }
  // An id that a table has left behind never holds again, so this refusal needs no record. The
  // client can then send the same change with the new id.
  if (flight.proposal.refusal) {
    if (std::optional<Error> stale = stale_table_id(change, node_.catalog)) {
      flight.proposal.refusal.reset();
      flight.proposal.unrecorded = std::move(stale);
    }
  }
  propose_in_order(change.id.client);
}

void CommitPipeline::resolve(const CallPtr<Resolve>& call) {
  enqueue(participant_.new_ticket(), call, call->reply, call->request.id).resolves = true;
  propose_in_order(call->request.id.client);
}

void CommitPipeline::claim_parts(const Change& commit_request, InFlight& flight) {
  const ClusterMap& cluster = node_.settings.cluster;
  Proposal& proposal = flight.proposal;
  if (!proposal.refusal) {
    proposal.refusal = failure_of([&] { check_tickets(commit_request, node_.settings); });
  }
  const std::uint64_t digest = Sealer::digest(commit_request);
  for (const PartTicket& part : commit_request.parts) {
    // A node's part of a push may have none of its dense gradients.
    if (membership_.claim(part, Sealer::with_dense(digest, commit_request, cluster, part.node)) ||
        (commit_request.kind() == ChangeKind::push && membership_.claim(part, digest))) {
      flight.parts.push_back(part);
      continue;
    }
    proposal.unrecorded =
        Error(ErrorKind::outdated,
              concat(part.node < cluster.size() ? cluster.describe(part.node) : "a node",
                     " staged its part, but the lead no longer takes it"));
  }
  if (commit_request.refusal && commit_request.refusal->kind() == ErrorKind::outdated) {
    proposal.unrecorded = std::exchange(proposal.refusal, std::nullopt);
  }
  // A commit request reserves no room in the lead's log, so a blocked log must refuse it here.
  if (const std::optional<Error>& blocked = wal_.blocked(); blocked && wal_.logs_changes()) {
    proposal.unlogged = Error(blocked->kind(), node_.named(blocked->what()));
  }
}

void CommitPipeline::on_vote(const Vote& vote) {
  InFlight& flight = in_flight_.at(vote.ticket);
  flight.is_preparing = false;
  flight.proposal.refusal = vote.refusal;
  flight.proposal.unlogged = vote.unlogged;
  propose_in_order(flight.id.client);
}

// One client's changes reach the sequencer in the order of their arrival, however long each takes
// to prepare.
void CommitPipeline::propose_in_order(ClientId client) {
  std::deque<Ticket>& queue = unproposed_.at(client);
  for (; !queue.empty() && !in_flight_.at(queue.front()).is_preparing; queue.pop_front()) {
    InFlight& flight = in_flight_.at(queue.front());
    const bool abandoned = flight.call->abandoned();
    std::optional<Error>& refusal = flight.proposal.refusal;
    if (node_.is_stopping()) refusal = node_.stop_reason();
    if (!refusal) refusal = exceeded_limit(flight.proposal, node_.catalog, node_.settings);
    // Another client's change may have made this one a rewrite while it waited for the log.
    if (!refusal && !flight.proposal.unlogged && !flight.proposal.unrecorded && !flight.is_voted &&
        !rewrites_of(flight.proposal, node_.catalog).empty()) {
      flight.proposal.unrecorded = Error(ErrorKind::busy, "the table has just changed: try again");
    }
    carry_out(flight.resolves ? sequencer_.resolve(queue.front(), flight.id)
                              : sequencer_.propose(std::move(flight.proposal)));
    if (abandoned) drop_orphans();
  }
  if (queue.empty()) unproposed_.erase(client);
}

void CommitPipeline::drop_orphans() {
  carry_out(sequencer_.drop_orphans(
      [&](Ticket ticket) { return in_flight_.at(ticket).call->abandoned(); }));
}

void CommitPipeline::on_restart_of(NodeNumber member) {
  const auto has_part = [&](Ticket ticket) {
    return std::ranges::count(in_flight_.at(ticket).parts, member, &PartTicket::node) > 0;
  };
  const std::string text = node_.settings.cluster.describe(member) + " was restarted";
  carry_out(sequencer_.send_back(has_part, {ErrorKind::outdated, text}));
}

void CommitPipeline::carry_out(const Decisions& decisions) {
  for (const Commit& commit : decisions.commits) decide(commit);
  if (!decisions.commits.empty()) on_decided_();
  for (const auto& [ticket, outcome] : decisions.outcomes) answer(ticket, outcome);
}

void CommitPipeline::decide(const Commit& commit) {
  const auto decision = std::make_shared<Decision>();
  decision->version = commit.version;
  decision->steps = commit.steps;
  for (const Ticket ticket : commit.tickets) {
    InFlight& flight = in_flight_.at(ticket);
    flight.is_committed = true;
    writers_.note_change(*flight.call, flight.id.client, commit.version, flight.proposal.rank,
                         commit.steps);
    decision->changes.push_back(std::move(flight.id));
    decision->parts.insert(decision->parts.end(), flight.parts.begin(), flight.parts.end());
    if (!flight.commit_request) continue;
    const auto* const alter = flight.commit_request->as<AlterTable>();
    for (const Succession& each : commit.successions) {
      const bool is_adoption = alter != nullptr && adoption_of(*alter);
      writers_.note_succession(each.predecessor, each.table->id,
                               is_adoption ? &flight.call->author : nullptr);
    }
    decision->commit_request = std::move(*flight.commit_request);
    decision->moved = std::move(flight.moved);
  }
  membership_.replicate(decision);
  participant_.apply(commit, decision);
}

// The answer need not wait for the shards to apply a commit: any later read queues behind it.
void CommitPipeline::answer(Ticket ticket, const Outcome& outcome) {
  const auto entry = in_flight_.extract(ticket);
  const InFlight& flight = entry.mapped();
  for (const PartTicket& part : flight.parts) {
    membership_.release(part, flight.is_committed);
    if (!flight.is_committed && part.node == node_.settings.node) participant_.discard(part.number);
  }
  for (const auto& [table, shard] : flight.fenced) {
    if (!flight.is_committed || table == kDenseTable) continue;
    shards_.send_for(*flight.call, table, shard, FenceTask{flight.call});
  }
  if (outcome.reply.table) drafts_.note(outcome.reply.table->id, *flight.call);
  // The first attempt of a retried change may have come before a restart.
  if (outcome.reply.applied && !flight.is_committed)
    writers_.note_change(*flight.call, flight.id.client, outcome.reply.version);
  hold_until_logged(flight.call, outcome.reply.applied);
  *flight.reply = outcome.reply;
  flight.reply->stamp = node_.stamp();
  // To learn that a change was refused is a good answer to resolve().
  const bool is_ruled_out = flight.resolves && outcome.is_promised;
  // For a client that does not route, another node may still be trying the change, and would go on
  // after a restart of the lead. So the abort must be in the log.
  if (is_ruled_out && !node_.settings.cluster.is_single()) wal_.log_abort(flight.id, flight.call);
  flight.call->finish_part(is_ruled_out ? std::nullopt : outcome.refusal);
}

void CommitPipeline::hold_until_logged(const std::shared_ptr<CallState>& call, bool took_version) {
  if (wal_.logged() >= node_.version()) return;
  call->add_parts(1);
  held_.push_back({call, node_.version(), took_version});
  if (node_.failure) release_held();
}

void CommitPipeline::release_held() {
  const std::optional<Error>& failure = node_.failure;
  for (; !held_.empty() && (failure || held_.front().version <= wal_.logged()); held_.pop_front()) {
    const Held& held = held_.front();
    if (!held.call) continue;
    const bool is_in_doubt = failure && held.took_version;
    held.call->finish_part(is_in_doubt ? Error(ErrorKind::outcome_unknown, failure->what())
                                       : failure);
  }
}

void CommitPipeline::tick(Clock::time_point now) {
  writers_.tick(now);
  drop_orphans();
  carry_out(sequencer_.expire(now));
  for (Held& held : held_) {
    if (!held.call || (!held.call->abandoned() && !wal_.is_overdue(*held.call))) continue;
    const ErrorKind kind = held.took_version ? ErrorKind::outcome_unknown : ErrorKind::unavailable;
    std::exchange(held.call, nullptr)->finish_part(wal_.overdue_error(kind));
  }
  // The entry of a change stays without its call: a restore must still wait for that version.
  std::erase_if(held_, [](const Held& held) { return !held.call && !held.took_version; });
}

}  // namespace embank
