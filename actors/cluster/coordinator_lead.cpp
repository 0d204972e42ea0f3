// What the lead of a cluster does: it commits commit requests, appends its members, and gathers
// their shares of a checkpoint.
#include "actors/coordinator.h"
#include "actors/durability/consent.h"

namespace embank {

void Coordinator::resume_as_lead(StoreState& state) {
  membership_.open_epoch(history_.current(), std::move(state.backlog));
  membership_[settings_.cluster.lead()].tickets.open({incarnation_, history_.current()});
  // The members may have more than this node. Then the cluster goes back once, before it serves.
  leading_ = {.awaits_all = catalog().version == 0 || state.log_is_missing,
              .tables_are_due = leading_.tables_are_due,
              .replayed_to = catalog().version};
  // The log is from a run with another durability, and going back would now give it up.
  if (!logs_changes() && catalog().version > jobs_.covered().value_or(0))
    jobs_.request_checkpoint();
  status_.identity = {store_, history_};
  status_.folder_id = folder_id_;
}

const Membership::Status& Coordinator::status() {
  status_.version = catalog().version;
  // A lost log keeps nothing, and the members must get to the checkpoint that will.
  status_.logged = logs_changes() && !log_is_lost_ ? logged_ : catalog().version;
  status_.checkpoint = jobs_.covered().value_or(0);
  status_.is_blank = leading_.awaits_all && catalog().version == 0;
  status_.has_logged_changes = logs_changes() || leading_.replayed_to > status_.checkpoint;
  return status_;
}

void Coordinator::claim_parts(Change& commit_request, InFlight& flight) {
  if (!flight.proposal.refusal) {
    flight.proposal.refusal = failure_of([&] { check_tickets(commit_request, settings_); });
  }
  const std::uint64_t digest = Sealer::digest(commit_request);
  const auto claim = [&](const PartTicket& part) {
    TicketBook& book = membership_[part.node].tickets;
    // A node's part of a push may have none of its dense gradients.
    return book.claim(part,
                      Sealer::with_dense(digest, commit_request, settings_.cluster, part.node)) ||
           (commit_request.kind() == ChangeKind::push && book.claim(part, digest));
  };
  for (const PartTicket& part : std::exchange(commit_request.parts, {})) {
    const bool is_known = part.node < settings_.cluster.nodes().size();
    const bool follows = part.node == settings_.cluster.lead() ||
                         (is_known && membership_[part.node].order == Append::Order::follow);
    if (follows && claim(part)) {
      flight.parts.push_back(part);
      continue;
    }
    flight.proposal.outdated = Error(
        ErrorKind::outdated, concat(is_known ? settings_.cluster.describe(part.node) : "a node",
                                    " staged its part, but the lead no longer takes it"));
  }
  if (commit_request.refusal && commit_request.refusal->kind() == ErrorKind::outdated) {
    flight.proposal.outdated = std::exchange(flight.proposal.refusal, std::nullopt);
  }
  if (log_is_full()) flight.proposal.unlogged = full_log_error();
  if (log_blocked_ && logs_changes()) {
    flight.proposal.unlogged =
        Error(log_blocked_->kind(), concat(describe_self(), ": ", log_blocked_->what()));
  }
  flight.id = commit_request.id;
  if (commit_request.kind() != ChangeKind::push)
    flight.commit_request = std::make_shared<Change>(std::move(commit_request));
}

void Coordinator::release_parts(const InFlight& flight) {
  for (const PartTicket& part : flight.parts) {
    Membership::Member& member = membership_[part.node];
    member.tickets.release(part.number);
    if (flight.applied) continue;
    if (part.node == settings_.cluster.lead()) {
      free_part(part.number);
    } else {
      member.voids.push_back(part.number);
    }
  }
}

void Coordinator::decide(const Commit& commit) {
  const auto decision = std::make_shared<Decision>();
  decision->version = commit.version;
  decision->steps = commit.steps;
  for (const Ticket ticket : commit.tickets) {
    InFlight& flight = changes_.at(ticket);
    flight.applied = true;
    decision->changes.push_back(std::move(flight.id));
    decision->parts.insert(decision->parts.end(), flight.parts.begin(), flight.parts.end());
    if (flight.commit_request) decision->commit_request = *flight.commit_request;
  }
  membership_.backlog().add(decision);
  apply(commit, decision);
}

void Coordinator::send_appends() {
  const Membership::Status& lead = status();
  for (const NodeNumber node : membership_.others()) {
    std::optional<Append> append = membership_.next_append(node, lead);
    if (!append) continue;
    append->marker = leading_.marker;
    if (append->marker) append->marker->owed = membership_[node].owes_share;
    append->published = leading_.published;
    append->keeps_log = leading_.keeps_logs;
    if (jobs_.failure()) append->checkpoint_error = jobs_.failure()->what();
    append->may_leave = membership_[node].heartbeat.leaving && !shutting_down_ &&
                        (jobs_.running() == nullptr || storage_->hung_disk());
    cluster_->send(node, encode(*append, node));
  }
}

void Coordinator::on_member_event(const PeerEvent& event) {
  if (event.node == settings_.cluster.lead() || event.node >= settings_.cluster.nodes().size())
    return;
  if (!event.message) return membership_.lose(event.node);
  Heartbeat heartbeat;
  // While the lead's own state is being replaced, it can judge nobody.
  if (failure_of([&] { heartbeat = decode_heartbeat(*event.message); }) || failure_ ||
      restore_step_ == RestoreStep::replacing) {
    membership_[event.node].silent_beats = 0;
    return;
  }
  if (const std::optional<Append> challenge = membership_.challenge(event.node, heartbeat)) {
    return cluster_->send(event.node, encode(*challenge, event.node));
  }
  accept(event.node, std::move(heartbeat));
}

void Coordinator::accept(NodeNumber node, Heartbeat heartbeat) {
  const Membership::Member& member = membership_[node];
  const bool is_new = heartbeat.incarnation != member.heartbeat.incarnation;
  const bool starts_leaving = heartbeat.leaving && (is_new || !member.heartbeat.leaving);
  const std::uint64_t progress =
      heartbeat.progress - std::min(heartbeat.progress, member.heartbeat.progress);
  const bool loses_log = heartbeat.log_is_lost && (is_new || !member.heartbeat.log_is_lost);
  const bool was_refused = member.is_refused();
  if (!membership_.accept(node, std::move(heartbeat), status())) return;

  if (is_new) fail_share(node, "it was restarted");
  if (member.is_refused() && (is_new || !was_refused)) {
    storage_->warn(
        concat(settings_.cluster.describe(node), " is refused, because ", member.reason));
  }
  if (starts_leaving || loses_log) jobs_.request_checkpoint();
  if (CheckpointJobs::Job* const job = jobs_.running()) job->progress->advance(progress);
  const std::optional<NodeFiles>& share = member.heartbeat.share;
  if (share && leading_.marker && share->checkpoint == leading_.marker->checkpoint) {
    take_share(node, *share);
  }
}

void Coordinator::take_share(NodeNumber node, NodeFiles share) {
  if (!std::exchange(membership_[node].owes_share, false)) return;
  share.node = node;
  if (!share.failure.empty())
    share.failure = settings_.cluster.describe(node) + ": " + share.failure;
  storage_->send(std::move(share));
}

void Coordinator::fail_share(NodeNumber node, const std::string& why) {
  if (leading_.marker)
    take_share(node, {.checkpoint = leading_.marker->checkpoint, .failure = why});
}

void Coordinator::announce_checkpoint(const BeginTask& task) {
  leading_.marker = {task.manifest.id, task.manifest.version,
                     task.snapshot->full ? std::nullopt : jobs_.covered()};
  for (const NodeNumber node : membership_.others()) membership_[node].owes_share = true;
  membership_.make_all_due();
}

void Coordinator::end_checkpoint_in_cluster(const JobNews& news) {
  if (news.failure) {
    // It may be in the folder all the same, and a member may start from it.
    next_is_full_ = true;
  } else {
    leading_.published = leading_.marker.value().checkpoint;
    leading_.keeps_logs = news.keeps_log;
  }
  leading_.marker.reset();
  for (const NodeNumber node : membership_.others()) membership_[node].owes_share = false;
  membership_.make_all_due();
}

std::uint64_t Coordinator::longest_log() const {
  std::uint64_t bytes = log_bytes_;
  for (const NodeNumber node : membership_.others()) {
    const Heartbeat& heartbeat = membership_[node].heartbeat;
    if (heartbeat.published == leading_.published) bytes = std::max(bytes, heartbeat.log_bytes);
  }
  return bytes;
}

void Coordinator::beat_as_lead() {
  membership_.beat();
  beats_of_grace_ -= std::min(beats_of_grace_, 1U);
  leading_.beats_until_rollback -= std::min(leading_.beats_until_rollback, 1U);
  if (restore_step_ == RestoreStep::replacing) return;
  TicketBook& own = membership_[settings_.cluster.lead()].tickets;
  for (const Ticket ticket : parts_.beat()) {
    if (own.give_up(ticket)) free_part(ticket);
  }
  own.forget_before(parts_.oldest(last_ticket_));
}

// After every event, before calls and jobs go on.
void Coordinator::watch_members() {
  if (restore_step_ == RestoreStep::replacing) return;
  for (const NodeNumber node : membership_.others()) {
    if (membership_[node].owes_share && !membership_.has_joined(node)) {
      const std::string problem = membership_.problem_of(node);
      fail_share(node, problem.empty() ? "it had to be reloaded" : problem);
    }
  }
  if (leading_.job_awaits_members && (membership_.is_settled() || shutting_down_)) {
    leading_.job_awaits_members = false;
    finish_restore(std::nullopt);
  }
  const std::optional<NodeNumber> straggler = membership_.straggler();
  leading_.must_go_back = straggler && leading_.beats_until_rollback == 0 && !shutting_down_;
  if (leading_.must_go_back && membership_[*straggler].is_ahead && status().has_logged_changes &&
      !settings_.storage.accept_loss) {
    refuse_to_lead(*straggler);
  } else if (leading_.must_go_back && !failure_ && jobs_.running() == nullptr) {
    storage_->warn(concat(
        "the cluster goes back to version ", jobs_.covered().value_or(0), " for ",
        settings_.cluster.describe(*straggler), ": ", membership_[*straggler].reason,
        status().has_logged_changes ? ". Each node sets its log aside in its data_dir" : ""));
    leading_.tables_are_due = true;
    jobs_.start_rollback();
    storage_->send(VerifyTask{{}, jobs_.running()->progress, true});
  }
  note_comings_and_goings();
  if (leading_.all_have_joined) {
    leading_.awaits_all = false;
    beats_of_grace_ = 0;
  }
  if (beats_of_grace_ == 0 && !leading_.must_go_back && !leading_.job_awaits_members) say_ready();
  if (leading_.tables_are_due && !leading_.awaits_all && !leading_.must_go_back &&
      restore_step_ == RestoreStep::none && !(log_blocked_ && logs_changes())) {
    leading_.tables_are_due = false;
    create_configured_tables();
  }
}

// The members keep what they have, and wait for a lead with the right directory.
void Coordinator::refuse_to_lead(NodeNumber ahead) {
  if (std::exchange(leading_.is_refused, true)) return;
  const Heartbeat& heartbeat = membership_[ahead].heartbeat;
  cluster_->stop(invalid_argument(
      settings_.cluster.describe(ahead), " is at version ", heartbeat.stamp.version,
      heartbeat.store != store_ ? " of another store" : "", ", which the log of the lead in ",
      printable(settings_.storage.data_dir),
      " does not have. Start each node with the data_dir that it had. Or, to let "
      "the whole cluster ",
      describe_going_back(jobs_.covered().value_or(0),
                          std::max(heartbeat.stamp.version, catalog().version)),
      ", start the lead once with ", kAcceptLoss));
}

void Coordinator::note_comings_and_goings() {
  bool all = true;
  for (const NodeNumber node : membership_.others()) {
    const bool has_joined = membership_.has_joined(node);
    all = all && has_joined;
    if (has_joined && reported_down_.erase(node) > 0) {
      storage_->warn(settings_.cluster.describe(node) + " is up");
    } else if (membership_[node].silent_beats >= kBeatsUntilDown && !shutting_down_ &&
               reported_down_.insert(node).second) {
      storage_->warn(
          concat(settings_.cluster.describe(node), " is down: ", membership_.problem_of(node)));
    }
  }
  if (!std::exchange(leading_.all_have_joined, all) && all) jobs_.retry_now();
}

void Coordinator::create_configured_tables() {
  for (const TableSpec& spec : settings_.tables) {
    const auto call = std::make_shared<Call<Change>>();
    call->request = {
        CreateTable{spec, cluster_->placement(spec.device)}, {}, Portion::commit_request};
    call->on_done = [this, done = call.get()] {
      const std::optional<Error>& error = done->error();
      if (error && error->kind() == ErrorKind::invalid_argument) cluster_->stop(*error);
    };
    admit(call);
  }
}

std::vector<NodeStatus> Coordinator::node_statuses() const {
  std::vector<NodeStatus> all(settings_.cluster.nodes().size());
  for (const NodeNumber node : membership_.others()) {
    if (membership_.has_joined(node)) continue;
    const std::string problem = membership_.problem_of(node);
    all[node] = problem.empty() ? NodeStatus{NodeStatus::State::waiting, "it has not joined yet"}
                                : NodeStatus{NodeStatus::State::down, problem};
  }
  return all;
}

}  // namespace embank
