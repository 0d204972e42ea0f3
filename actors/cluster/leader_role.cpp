#include "actors/cluster/leader_role.h"

#include "actors/recovery/consent.h"

#include "core/specs/spec_changes.h"

namespace embank {

LeaderRole::LeaderRole(const NodeState& node, Runtime& runtime, Sequencer& sequencer,
                       ShardSet& shards, WalClient& wal, Participant& participant,
                       CheckpointerClient& checkpointer)
    : node_(node),
      runtime_(runtime),
      wal_(wal),
      participant_(participant),
      // Members hear of a decision before its client does, so that the client seldom gets to one
      // first. With a log, that is in on_logged().
      pipeline_(node, sequencer, shards, wal, participant, membership_, drafts_,
                [this] {
                  if (!wal_.logs_changes()) send_appends();
                }),
      rewrites_(node, shards, participant, membership_, pipeline_),
      checkpoints_(node, jobs_, wal, checkpointer, membership_),
      restores_(node, jobs_, wal, checkpointer, participant, pipeline_, checkpoints_) {}

void LeaderRole::open_epoch(StoreState& state) {
  checkpoints_.open_epoch(state.base);
  membership_.open_epoch(node_.epoch(), node_.incarnation, std::move(state.decisions));
  drafts_.open_epoch();
  replayed_to_ = node_.version();
  awaits_all_ = has_members() && (replayed_to_ == 0 || state.log_is_missing);
  all_have_joined_ = must_go_back_ = has_refused_to_lead_ = false;
  // A run with another durability left changes in the log. A rollback would lose them, unless a
  // checkpoint has them.
  if (has_members() && !wal_.logs_changes() && replayed_to_ > jobs_.covered().value_or(0)) {
    jobs_.request_checkpoint();
  }
}

Pause LeaderRole::pause(const Change* commit) const {
  if (restores_.pauses_calls() || must_go_back_) return Pause::restore;
  if (awaits_all_ || beats_of_grace_ > 0) return Pause::forming;
  return commit != nullptr ? wait_of_commit(*commit) : Pause::none;
}

Pause LeaderRole::wait_of_commit(const Change& change) const {
  if (membership_.unreplicated().is_full()) return Pause::replication;
  if (rewrites_.is_active()) return Pause::rewrite;
  if (!rewrites_.is_needed_for(change)) return Pause::none;
  // A checkpoint reads the rows as they were at its marker, and a rewrite keeps no copy of those.
  if (jobs_.is_running()) return Pause::checkpoint;
  return membership_.absentees().empty() ? Pause::none : Pause::absentees;
}

void LeaderRole::submit(const CallPtr<Change>& call, std::optional<Error> unlogged) {
  if (unlogged || !rewrites_.is_needed_for(call->request))
    return pipeline_.submit(call, {.unlogged = std::move(unlogged)});
  rewrites_.begin(call, has_news_of_job_);
  rewrites_.advance();
}

std::string LeaderRole::explain(Pause pause) const {
  if (pause == Pause::forming) return "the cluster has not formed yet: " + membership_.absentees();
  if (pause == Pause::rewrite) return "changes wait while every shard checks an alter or a load";
  if (pause == Pause::checkpoint)
    return "a table is not rewritten while a checkpoint or a restore runs: try again after it";
  if (pause == Pause::absentees)
    return "a table is rewritten only with all nodes, and " + membership_.absentees();
  return concat(node_.settings.cluster.describe(membership_.slowest()), " is ",
                membership_.unreplicated().size(), " versions behind, so changes wait for it");
}

void LeaderRole::describe(Description& description) const {
  if (std::optional<StorageStatus>& storage = description.storage) {
    storage->checkpoint_version = jobs_.covered();
    storage->checkpoint_running = jobs_.is_running();
    storage->checkpoint_error = checkpoint_error();
    storage->checkpoint_age_seconds = checkpoints_.age();
  }
  for (NodeNumber node = 0; has_members() && node < node_.settings.cluster.size(); ++node) {
    description.nodes.push_back(membership_.status_of(node));
  }
}

Membership::Status LeaderRole::status() const {
  const Version checkpoint = jobs_.covered().value_or(0);
  return {.identity = node_.identity,
          .folder_id = node_.folder_id,
          .version = node_.version(),
          // A lost log keeps nothing, and the members must get to the checkpoint that will.
          .logged = wal_.is_lost() ? node_.version() : wal_.logged(),
          .checkpoint = checkpoint,
          .is_blank = awaits_all_ && node_.version() == 0,
          .has_logged_changes = wal_.logs_changes() || replayed_to_ > checkpoint};
}

void LeaderRole::on_peer(const PeerEvent& event) {
  if (event.node == node_.settings.node || event.node >= node_.settings.cluster.size()) return;
  if (!event.message) return membership_.lose(event.node);
  std::optional<Heartbeat> heartbeat = read_message(node_, event, decode_heartbeat);
  if (!heartbeat) return;
  // While the lead's own state is being replaced, it can judge nobody.
  if (node_.failure || is_replacing_store()) {
    membership_[event.node].silent_beats = 0;
  } else if (const std::optional<Append> challenge =
                 membership_.challenge(event.node, *heartbeat)) {
    runtime_.send(event.node, encode(*challenge, event.node));
  } else {
    accept(event.node, std::move(*heartbeat));
  }
}

void LeaderRole::accept(NodeNumber node, Heartbeat heartbeat) {
  const Membership::Member& member = membership_[node];
  const Heartbeat& before = member.heartbeat;
  const bool is_new = heartbeat.incarnation != before.incarnation;
  const bool needs_checkpoint = (heartbeat.leaving && (is_new || !before.leaving)) ||
                                (heartbeat.log_is_lost && (is_new || !before.log_is_lost));
  const std::uint64_t progress = heartbeat.progress - std::min(heartbeat.progress, before.progress);
  const bool was_refused = member.is_refused();
  if (!membership_.accept(node, std::move(heartbeat), status())) return;

  if (is_new) {
    checkpoints_.fail_member(node, "it was restarted");
    pipeline_.on_restart_of(node);
    rewrites_.on_restart_of(node);
  }
  if (member.is_refused() && (is_new || !was_refused)) {
    node_.context.warn(
        concat(node_.settings.cluster.describe(node), " is refused, because ", member.reason));
  }
  if (needs_checkpoint) jobs_.request_checkpoint();
  if (CheckpointJobs::Job* const job = jobs_.running()) job->progress->advance(progress);
  if (member.heartbeat.share) checkpoints_.take_files(node, *member.heartbeat.share);
  if (member.heartbeat.vote) rewrites_.take_vote(node, *member.heartbeat.vote);
}

void LeaderRole::send_appends() {
  if (is_replacing_store()) return;
  for (const NodeNumber node : membership_.others()) {
    std::optional<Append> append = membership_.next_append(node, status());
    if (!append) continue;
    checkpoints_.inform(node, *append);
    rewrites_.inform(node, *append);
    append->may_leave = membership_[node].heartbeat.leaving && !node_.shutting_down &&
                        (!jobs_.is_running() || runtime_.hung_disk());
    runtime_.send(node, encode(*append, node));
  }
}

void LeaderRole::on_news(const JobNews& news) {
  has_news_of_job_ = true;
  const bool is_of_restore = jobs_.running()->restores() && !checkpoints_.is_writing_undo();
  is_of_restore ? restores_.on_news(news) : checkpoints_.on_news(news);
}

void LeaderRole::on_logged(bool log_was_lost) {
  if (log_was_lost) jobs_.request_checkpoint();
  send_appends();
  pipeline_.release_held();
}

void LeaderRole::tick(Clock::time_point now) {
  now_ = now;
  pipeline_.tick(now);
  jobs_.tick(now);
  rewrites_.tick(now);
  restores_.tick(now, pause(nullptr) == Pause::none);
  // While the lead cannot take an assign, a client that is there has no way to show it.
  const bool serves = pause(nullptr) == Pause::none && membership_.absentees().empty();
  for (const TableRef& draft : drafts_.take_orphans(now, serves))
    queue_own(DropTable{draft.name, draft.id}, [](const Error&) {});
}

void LeaderRole::beat() {
  membership_.beat();
  restores_.beat();
  beats_of_grace_ -= std::min(beats_of_grace_, 1U);
  if (is_replacing_store()) return;
  // The lead needs nobody's leave to free its own parts whose lease has run out.
  TicketBook& own = membership_[node_.settings.node].tickets;
  for (const Ticket ticket : participant_.parts().beat()) {
    if (own.give_up(ticket)) participant_.discard(ticket);
  }
  own.forget_before(participant_.oldest_ticket());
}

void LeaderRole::settle() {
  if (const std::optional<Error> reason = node_.stop_reason()) {
    pipeline_.withdraw_all(*reason);
    jobs_.shut_down(*reason);
  }
  rewrites_.advance();
  restores_.advance(membership_.is_settled());
  if (has_members() && !is_replacing_store()) watch_members();
  submit_own_changes();
}

void LeaderRole::start_work() {
  has_news_of_job_ = false;
  // A job waits for members that are about to join. At a shutdown it waits for the log's probe.
  const bool may_start = node_.shutting_down ? wal_.is_quiet() : membership_.is_settled();
  while (may_start && !rewrites_.is_active() &&
         jobs_.start_next(node_.version(), checkpoints_.longest_log())) {
    jobs_.running()->restores() ? restores_.start() : checkpoints_.start(now_);
  }
  send_appends();
}

void LeaderRole::watch_members() {
  for (const NodeNumber node : membership_.others()) {
    if (!membership_[node].owes_files || membership_.has_joined(node)) continue;
    const std::string problem = membership_.problem_of(node);
    checkpoints_.fail_member(node, problem.empty() ? "it had to be reloaded" : problem);
  }
  const std::optional<NodeNumber> straggler = membership_.straggler();
  must_go_back_ = straggler && restores_.may_roll_back() && !node_.shutting_down;
  if (must_go_back_) go_back_for(*straggler);
  note_comings_and_goings();
  if (must_go_back_) return;
  if (beats_of_grace_ == 0 && restores_.step() != RestoreController::Step::rejoining)
    runtime_.ready();
  if (tables_are_due_ && !awaits_all_ && !restores_.pauses_calls() &&
      !(wal_.blocked() && wal_.logs_changes())) {
    tables_are_due_ = false;
    create_configured_tables();
  }
}

void LeaderRole::go_back_for(NodeNumber straggler) {
  const StorageSettings& storage = node_.settings.storage;
  const Membership::Member& member = membership_[straggler];
  const Membership::Status lead = status();
  const std::string name = node_.settings.cluster.describe(straggler);
  if (member.is_ahead && lead.has_logged_changes && !storage.accept_loss) {
    // The members keep what they have, and wait for a lead with the right directory.
    if (std::exchange(has_refused_to_lead_, true)) return;
    const Version version = member.heartbeat.stamp.version;
    runtime_.stop(invalid_argument(
        name, " is at version ", version,
        member.heartbeat.store != lead.identity.store ? " of another store" : "",
        ", which the log of the lead in ", printable(storage.data_dir),
        " does not have. Start each node with the data_dir that it had. Or, to let the whole ",
        "cluster ", describe_going_back(lead.checkpoint, std::max(version, lead.version)),
        ", start the lead once with ", kAcceptLoss));
  } else if (!node_.failure && !jobs_.is_running() && !rewrites_.is_active()) {
    node_.context.warn(concat(
        "the cluster goes back to version ", lead.checkpoint, " for ", name, ": ", member.reason,
        lead.has_logged_changes ? ". Each node sets its log aside in its data_dir" : ""));
    tables_are_due_ = true;
    jobs_.start_rollback();
    restores_.start();
  }
}

void LeaderRole::note_comings_and_goings() {
  const ClusterMap& cluster = node_.settings.cluster;
  bool all = true;
  for (const NodeNumber node : membership_.others()) {
    const bool has_joined = membership_.has_joined(node);
    all = all && has_joined;
    if (has_joined && reported_down_.erase(node) > 0) {
      node_.context.warn(cluster.describe(node) + " is up");
    } else if (membership_[node].silent_beats >= kBeatsUntilDown && !node_.shutting_down &&
               reported_down_.insert(node).second) {
      node_.context.warn(
          concat(cluster.describe(node), " is down: ", membership_.problem_of(node)));
    }
  }
  if (std::exchange(all_have_joined_, all) || !all) return;
  awaits_all_ = false;
  beats_of_grace_ = 0;
  jobs_.retry_now();
}

// Only the lead of several nodes comes here: a node that is alone creates them as it opens.
void LeaderRole::create_configured_tables() {
  for (const TableSpec& spec : node_.settings.tables) {
    CreateTable create = configured_table(node_.settings, spec);
    const Catalog::Entry* const stored = node_.catalog.find(spec.name);
    if (const auto warning = overruled_configuration(create, stored ? &stored->info : nullptr)) {
      node_.context.warn(*warning);
      continue;
    }
    create.placement = node_.context.devices.placement(spec.device);
    queue_own(std::move(create), [this](const Error& error) {
      if (error.kind() == ErrorKind::invalid_argument) return runtime_.stop(error);
      if (error.kind() == ErrorKind::busy) tables_are_due_ = true;
      if (error.kind() == ErrorKind::out_of_capacity) node_.context.warn(error.what());
    });
  }
}

void LeaderRole::queue_own(Operation operation, std::function<void(const Error&)> on_error) {
  const auto& call = own_changes_.emplace_back(std::make_shared<Call<Change>>());
  call->request.operation = std::move(operation);
  call->request.portion = has_members() ? Portion::commit_request : Portion::whole;
  call->on_done = [done = call.get(), on_error = std::move(on_error)] {
    if (const std::optional<Error>& error = done->error()) on_error(*error);
  };
}

void LeaderRole::submit_own_changes() {
  // The configured tables are made during the members' grace too, so that no client finds none.
  const auto may_begin = [this](const Change& change) {
    return !node_.is_stopping() && !restores_.pauses_calls() && !must_go_back_ &&
           wait_of_commit(change) == Pause::none;
  };
  while (!own_changes_.empty() && may_begin(own_changes_.front()->request)) {
    const CallPtr<Change> call = std::move(own_changes_.front());
    own_changes_.pop_front();
    submit(call);
  }
}

}  // namespace embank
