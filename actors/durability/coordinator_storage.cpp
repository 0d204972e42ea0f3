// The coordinator's dealings with the log and the checkpointer.
#include "actors/coordinator.h"
#include "base/wall_time.h"

namespace embank {

void Coordinator::resume(StoreState& state, StorageOutbox& storage) {
  storage_ = &storage;
  store_ = state.store;
  folder_id_ = state.folder_id;
  history_ = state.history;
  incarnation_ = state.incarnation;
  sequencer_ = std::move(state.lead);
  applied_.clear();
  for (const auto& [table, shards] : state.shards) {
    for (std::uint32_t i = 0; i < shards.size(); ++i) applied_[{table, i}] = shards[i]->applied();
  }
  applied_[{kDenseTable, 0}] = state.dense->applied();
  logged_ = catalog().version;
  log_bytes_ = state.log_bytes;
  log_blocked_ = state.log_blocked;
  next_is_full_ = !state.base || state.base->chain_is_long;
  checkpoint_created_ = state.base ? state.base->created : "";
  jobs_.reset(catalog().version, state.base ? std::optional(state.base->version) : std::nullopt);
  if (in_cluster()) resume_in_cluster(state);
}

// Nobody may learn of a version that a crash could still take back.
void Coordinator::hold_until_logged(const std::shared_ptr<CallState>& call, bool took_version) {
  if (!logs_changes() || !leads() || logged_ >= catalog().version) return;
  call->add_parts(1);
  held_.push_back({call, catalog().version, took_version});
  if (failure_) release_held();
}

// In a cluster, another node may be routing an attempt, and would go on after the lead's restart.
void Coordinator::hold_until_abort_is_logged(const InFlight& resolving) {
  if (!in_cluster() || !logs_changes() || restore_step_ == RestoreStep::replacing) return;
  resolving.call->add_parts(1);
  log_bytes_ += kRecordsOverhead;
  to_log(AbortTask{resolving.proposal.id, resolving.call});
}

void Coordinator::release_held() {
  for (; !held_.empty() && (failure_ || held_.front().version <= logged_); held_.pop_front()) {
    const Held& held = held_.front();
    const bool in_doubt = failure_ && held.took_version;
    held.call->finish_part(in_doubt ? Error(ErrorKind::outcome_unknown, failure_->what())
                                    : failure_);
  }
}

void Coordinator::on_logged(const Logged& logged) {
  logged.failure ? fail(*logged.failure) : void(logged_ = logged.version);
  log_blocked_ = logged.closed ? std::nullopt : logged.blocked;
  receipts_due_ -= logged.receipts;
  if (logged.is_lost && !std::exchange(log_is_lost_, true) && logs_changes()) {
    storage_->warn(logged.blocked.value().what());
    leads() ? jobs_.request_checkpoint() : send_heartbeat();
  }
  if (in_cluster() && leads()) send_appends();
  release_held();
  for (const Ticket ticket : logged.parts) on_part_prepared({ticket});
  if (logged.closed) reload();
  advance();
}

void Coordinator::fail(const Error& reason) {
  if (failure_) return;
  failure_ = in_cluster() ? Error(reason.kind(), describe_self() + ": " + reason.what()) : reason;
  storage_->warn(reason.what());
  end_waiting(*failure_);
}

// Past twice its limit, the log waits for a checkpoint to cut it.
bool Coordinator::log_is_full() const {
  return logs_changes() && log_bytes_ / 2 > settings_.storage.max_log_bytes;
}

std::string Coordinator::checkpoint_error() const {
  if (!leads()) return member_.checkpoint_error;
  return jobs_.failure() ? jobs_.failure()->what() : "";
}

Error Coordinator::full_log_error() const {
  const std::string why = checkpoint_error();
  return {ErrorKind::out_of_capacity,
          concat("the log has grown to twice max_log_bytes, and no checkpoint can be written: ",
                 why.empty() ? "the store is closing" : why)};
}

void Coordinator::to_log(LogTask task) {
  flush_decisions();
  storage_->send(std::move(task));
}

// Its answer also shows that the log has done all that it was asked before.
void Coordinator::probe_log() {
  if (settings_.storage.data_dir.empty() || failure_) return;
  ++receipts_due_;
  to_log(ProbeTask());
}

// Those of one event go together, so that they share a sync and an append.
void Coordinator::flush_decisions() {
  if (!unsent_decisions_.empty()) storage_->send(LogTask(std::exchange(unsent_decisions_, {})));
}

void Coordinator::send_to_log(Ticket ticket, Change change) {
  log_bytes_ += payload_bytes(change) + kRecordsOverhead;
  to_log(LoggedChange{ticket, std::move(change)});
}

Coordinator::Pause Coordinator::pause_for(const AnyCall& call) const {
  if (shutting_down_ || failure_ || std::holds_alternative<CallPtr<JobRequest>>(call)) {
    return Pause::none;
  }
  if (restore_step_ != RestoreStep::none || leading_.must_go_back) return Pause::restore;
  if (leading_.awaits_all || (in_cluster() && leads() && beats_of_grace_ > 0))
    return Pause::forming;
  if (!leads() && !member_.joined) return Pause::joining;
  if (waits_for_disk(call)) return Pause::disk;
  const bool changes = std::holds_alternative<CallPtr<Change>>(call);
  if (!changes && !std::holds_alternative<CallPtr<Resolve>>(call)) return Pause::none;
  if (log_is_full() && checkpoint_error().empty()) return Pause::log;
  if (is_part(call)) return lacks_room_for(call) ? Pause::parts : Pause::none;
  return changes && membership_.backlog().is_full() ? Pause::backlog : Pause::none;
}

std::string Coordinator::describe(Pause pause) const {
  const std::string self = in_cluster() ? describe_self() + ": " : "";
  switch (pause) {
    case Pause::log:
      return concat(self, "the log is full, and the checkpoint that cuts it is still running in ",
                    printable(settings_.storage.checkpoint_dir));
    case Pause::disk:
      return self + describe_disk_wait();
    case Pause::forming:
      return "the cluster has not formed yet: " + membership_.absentees();
    case Pause::joining:
      return concat(self, "it has not been let in by the lead, ",
                    settings_.cluster.describe(settings_.cluster.lead()),
                    member_.silent_beats >= kBeatsUntilDown ? ", whose peer port it does not reach"
                    : member_.reason.empty()                ? ""
                                                            : ", because " + member_.reason);
    case Pause::parts:
      return concat(self, "it holds ", format_bytes(parts_.bytes()),
                    " of changes that wait for a commit");
    case Pause::backlog:
      return concat(settings_.cluster.describe(membership_.slowest()), " is ",
                    membership_.backlog().size(), " versions behind, so changes wait for it");
    default:
      return self + "the store is still being restored";
  }
}

void Coordinator::expire_paused(Clock::time_point now) {
  std::erase_if(paused_, [&](const AnyCall& call) {
    CallState& state = state_of(call);
    if (state.deadline > now && !state.abandoned()) return false;
    // Not a timeout, which would tell the client that an earlier attempt was withdrawn too.
    state.finish_part(Error(ErrorKind::unavailable, describe(pause_for(call))));
    return true;
  });
}

template <class Request>
bool Coordinator::refuse_without_folder(const CallPtr<Request>& call) const {
  if (settings_.storage.has_checkpoints()) return false;
  call->finish_part(invalid_argument(
      "this store has no directory, so it has no checkpoints: give embank.open a path, or ",
      "embank serve a --data directory"));
  return true;
}

void Coordinator::start(const CallPtr<JobRequest>& call) {
  if (!refuse_without_folder(call)) jobs_.submit(call);
}

void Coordinator::start(const CallPtr<ListCheckpoints>& call) {
  if (!refuse_without_folder(call)) storage_->send(CheckpointerTask(call));
}

void Coordinator::start(const CallPtr<ReadCheckpoint>& call) {
  if (!refuse_without_folder(call)) storage_->send(CheckpointerTask(call));
}

// After every event.
void Coordinator::advance() {
  if (!settings_.storage.has_checkpoints() && !in_cluster()) return;
  // Whether a last checkpoint that fails is a loss depends on the log's being there.
  if (shutting_down_ && restore_step_ != RestoreStep::replacing &&
      !std::exchange(has_probed_to_stop_, true)) {
    probe_log();
  }
  if (in_cluster()) leads() ? watch_members() : watch_lead();
  const bool is_quiet = preparing_.empty() && held_.empty() && receipts_due_ == 0;
  if (restore_step_ == RestoreStep::quieting && is_quiet) record_restore();
  if (!paused_.empty()) {
    for (AnyCall& call : std::exchange(paused_, {})) {
      pause_for(call) != Pause::none ? paused_.push_back(std::move(call)) : admit(call);
    }
  }
  if (runs_jobs()) start_jobs();
  flush_decisions();
  if (in_cluster() && leads() && restore_step_ != RestoreStep::replacing) send_appends();
}

void Coordinator::start_jobs() {
  // A member that is about to join is waited for.
  if (shutting_down_ ? receipts_due_ > 0 : !membership_.is_settled()) return;
  while (const CheckpointJobs::Job* const job =
             jobs_.start_next(catalog().version, longest_log())) {
    if (job->request.kind == JobRequest::Kind::restore) {
      storage_->send(VerifyTask{job->request.which, job->progress});
    } else if (failure_) {
      jobs_.finish(failure_, {});
    } else if (std::optional<Error> rollback = rollback_since(job->seen)) {
      // A restore came first, so its extra belongs to rows that are gone.
      jobs_.finish(std::move(rollback), {});
    } else if (job->request.kind == JobRequest::Kind::last &&
               catalog().version == jobs_.covered().value_or(0)) {
      jobs_.running()->checkpoint.version = catalog().version;
      storage_->send(SealTask{membership_.all_have_fitted()});
    } else if (const std::string absent = membership_.absentees(); !absent.empty()) {
      jobs_.running()->checkpoint.version = catalog().version;
      finish_checkpoint({.failure = Error(ErrorKind::unavailable, absent), .when = next_beat_});
    } else {
      begin_checkpoint();
    }
  }
}

void Coordinator::begin_checkpoint() {
  CheckpointJobs::Job& job = *jobs_.running();
  job.checkpoint.version = catalog().version;
  BeginTask task{
      storage_->make_snapshot(), sequencer_.manifest(), job.request.extra, {}, job.progress};
  // A member can add only to the checkpoint that it last wrote or loaded, or to a later one.
  task.snapshot->full = job.request.full || next_is_full_ ||
                        membership_.newest_checkpoint() > jobs_.covered().value_or(0);
  task.manifest.id = derive_key(~incarnation_, ++checkpoints_begun_);
  task.manifest.automatic = job.automatic;
  task.was_asked_to_be_full = job.request.full;
  task.is_last = job.request.kind == JobRequest::Kind::last;
  if (in_cluster()) announce_checkpoint(task);
  mark_and_begin(std::move(task));
}

// The marker goes into each shard's queue between the same two changes.
std::vector<ShardName> Coordinator::mark_and_begin(BeginTask task) {
  using Source = BeginTask::Source;
  task.manifest.store = store_;
  task.manifest.history = history_;
  std::vector<ShardName> marked;
  const auto mark = [&](Source source, ShardName shard) {
    send_to(marked.emplace_back(shard), MarkTask{task.snapshot, task.sources.size()});
    source.applied = applied_[shard];
    storage_->connect(shard, source);
    task.sources.push_back(std::move(source));
  };
  mark({Source::Kind::dense}, {kDenseTable, 0});
  for (std::size_t t = 0; t < task.manifest.tables.size(); ++t) {
    const StoredTable& table = task.manifest.tables[t];
    for (std::uint32_t shard = 0; shard < table.shards.size(); ++shard) {
      mark({Source::Kind::shard, t, shard}, {table.id, shard});
    }
  }
  const CutTask cut{catalog().version, MarkTask{task.snapshot, task.sources.size()},
                    task.manifest.id};
  const bool has_log = !settings_.storage.data_dir.empty();
  if (has_log) task.sources.push_back({Source::Kind::log});
  storage_->send(std::move(task));
  if (has_log) {
    ++receipts_due_;
    to_log(cut);
  }
  log_bytes_at_marker_ = log_bytes_;
  return marked;
}

void Coordinator::on_news(const JobNews& news) {
  if (!leads()) {
    on_member_news(news);
    return advance();
  }
  CheckpointJobs::Job& job = *jobs_.running();
  switch (news.kind) {
    case JobNews::Kind::started:
      jobs_.note_started();
      break;
    case JobNews::Kind::must_be_full:
      next_is_full_ = base_is_lost_ = true;
      if (const std::string absent = membership_.absentees(); !absent.empty()) {
        finish_checkpoint({.failure = Error(ErrorKind::unavailable, absent), .when = news.when});
      } else {
        begin_checkpoint();
      }
      break;
    case JobNews::Kind::written:
    case JobNews::Kind::shared:
      finish_checkpoint(news);
      break;
    case JobNews::Kind::verified:
      job.checkpoint = news.checkpoint;
      restore_to_ = news.stamp;
      if (!news.failure) restore_step_ = RestoreStep::quieting;
      news.failure ? finish_restore(news.failure) : probe_log();
      break;
    case JobNews::Kind::sealed:
      jobs_.finish(std::nullopt, news.when);
      break;
    case JobNews::Kind::recorded:
      news.failure ? finish_restore(news.failure) : close_log();
      break;
    case JobNews::Kind::reloaded:
      take_reloaded(news);
      restore_step_ = RestoreStep::none;
      job.restored_to = stamp();
      // Until they have reloaded, the members would answer from what is lost.
      leading_.job_awaits_members = in_cluster() && !news.failure;
      if (!leading_.job_awaits_members) finish_restore(news.failure ? failure_ : std::nullopt);
      break;
  }
  advance();
}

void Coordinator::take_reloaded(const JobNews& news) {
  if (news.failure) {
    parts_ = PreparedParts(last_ticket_);  // Their shards are gone.
    return fail({ErrorKind::unavailable,
                 concat("the restore was recorded but could not be loaded, so the store serves no ",
                        "more until it is opened again: ", news.failure->what())});
  }
  storage_->adopt(*news.state);
  resume(*news.state, *storage_);
}

void Coordinator::finish_checkpoint(const JobNews& news) {
  CheckpointJobs::Job& job = *jobs_.running();
  if (leading_.marker) end_checkpoint_in_cluster(news);
  if (!news.failure) {
    if (!settings_.storage.data_dir.empty()) to_log(CoveredTask{news.checkpoint.version, news.id});
    // With no log, only another checkpoint can keep what was decided meanwhile.
    if (log_is_lost_ && logs_changes() && catalog().version > news.checkpoint.version)
      jobs_.request_checkpoint();
    base_is_lost_ = false;
    job.checkpoint = news.checkpoint;
    next_is_full_ = news.next_is_full;
    checkpoint_created_ = news.checkpoint.created;
    log_bytes_ -= log_bytes_at_marker_;
    return jobs_.finish(std::nullopt, news.when);
  }
  const Error failure(news.failure->kind() == ErrorKind::out_of_capacity ? news.failure->kind()
                                                                         : ErrorKind::unavailable,
                      concat("the checkpoint of version ", job.checkpoint.version,
                             " failed: ", news.failure->what()));
  if (job.automatic && !jobs_.failure()) storage_->warn(failure.what());
  jobs_.finish(job.request.kind == JobRequest::Kind::last ? failure_to_stop(failure) : failure,
               news.when);
}

// A node that stops without a checkpoint relies on its log. The error's kind tells if it cannot.
Error Coordinator::failure_to_stop(const Error& no_checkpoint) const {
  if (!logs_changes() || !(log_is_lost_ || base_is_lost_)) return no_checkpoint;
  return {ErrorKind::outcome_unknown,
          concat(no_checkpoint.what(), ". And the log cannot bring the store back, because ",
                 log_is_lost_ ? "it was deleted or moved"
                              : "the checkpoint that it goes on from is damaged or gone")};
}

// No change is between its arrival and the log now, no segment is about to begin, and new calls
// wait.
void Coordinator::record_restore() {
  const bool stands_there = restore_to_.version == catalog().version &&
                            history_.contains(restore_to_) &&
                            jobs_.running()->request.kind != JobRequest::Kind::rollback;
  std::optional<Error> refusal = failure_;
  // The restored store begins a segment, and it is better not to start than to find that it cannot.
  if (!refusal && !stands_there && log_blocked_) {
    refusal = Error(log_blocked_->kind(), concat("nothing was restored: ", log_blocked_->what()));
  }
  const bool wanted = !stands_there && !refusal;
  storage_->send(RecordRestoreTask{wanted, history_});
  restore_step_ = RestoreStep::replacing;
  if (!wanted) finish_restore(std::move(refusal));
}

// The reload may read the log, so it waits for the last write.
void Coordinator::close_log() {
  carry_out(sequencer_.withdraw_all(
      {ErrorKind::rolled_back,
       concat("the store was restored to version ", restore_to_.version, " while this push waited"),
       restore_to_.version}));
  if (in_cluster()) {
    refuse_unanswered_parts({ErrorKind::outdated, describe_self() + " is being restored"});
  }
  for (const WaitingRead& read : std::exchange(waiting_reads_, {})) paused_.push_back(read.call);
  settings_.storage.data_dir.empty() ? reload() : to_log(CloseTask());
}

void Coordinator::reload() {
  ReloadTask task{{settings_.tables}, leads() ? jobs_.running()->progress : member_.progress};
  for (const TableInfo* table : catalog().tables()) task.layouts.tables.push_back(table->spec);
  storage_->stop_all_shards();
  storage_->send(std::move(task));
}

void Coordinator::finish_restore(std::optional<Error> failure) {
  CheckpointJobs::Job& job = *jobs_.running();
  if (failure && job.request.kind == JobRequest::Kind::rollback) {
    storage_->warn(concat("the cluster cannot go back: ", failure->what()));
    leading_.beats_until_rollback = 2 * kBeatsUntilDown;
  }
  restore_step_ = RestoreStep::none;
  job.restored_to = job.restored_to.value_or(stamp());
  jobs_.finish(std::move(failure), {});
}

StorageStatus Coordinator::storage_status() {
  const StorageSettings& storage = settings_.storage;
  return {durability_name(storage.data_dir.empty() ? Durability::checkpoint : storage.durability),
          log_bytes_,
          storage.checkpoint_dir,
          leads() || member_.checkpoint == 0 ? jobs_.covered() : member_.checkpoint,
          jobs_.running() != nullptr || member_.share.has_value(),
          checkpoint_error(),
          leads() && jobs_.covered() ? std::optional(seconds_since(checkpoint_created_))
                                     : std::nullopt};
}

}  // namespace embank
