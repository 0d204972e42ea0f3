// The coordinator's dealings with the log and the checkpointer.
#include "actors/coordinator.h"

namespace embank {

void Coordinator::resume(StoreState& state, StorageOutbox& storage) {
  storage_ = &storage;
  store_ = state.store;
  history_ = state.history;
  lead_ = std::move(state.lead);
  applied_.clear();
  for (const auto& [table, shards] : state.shards) {
    for (std::uint32_t i = 0; i < shards.size(); ++i) applied_[{table, i}] = shards[i]->applied();
  }
  applied_[{kDenseTable, 0}] = state.dense->applied();
  logged_ = catalog().version;
  log_bytes_ = state.log_bytes;
  next_is_full_ = !state.base || state.base->chain_is_long;
  jobs_.reset(catalog().version, state.base ? std::optional(state.base->version) : std::nullopt);
}

// Nobody may learn of a version that a crash could still take back.
void Coordinator::hold_until_logged(const std::shared_ptr<CallState>& call, bool took_version) {
  if (!logs_changes() || logged_ >= catalog().version) return;
  call->add_parts(1);
  held_.push_back({call, catalog().version, took_version});
  if (failure_) release_held();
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
  release_held();
  advance();
}

void Coordinator::fail(const Error& reason) {
  if (failure_) return;
  failure_ = reason;
  storage_->warn(reason.what());
  end_waiting(reason);
}

// Past twice its limit, the log waits for a checkpoint to cut it.
bool Coordinator::log_is_full() const {
  return logs_changes() && log_bytes_ / 2 > settings_.storage.max_log_bytes;
}

void Coordinator::send_to_log(Ticket ticket, Change change, InFlight& flight) {
  if (log_is_full()) {
    flight.proposal.unlogged =
        Error(ErrorKind::out_of_capacity,
              concat("the log has grown to twice max_log_bytes, and no checkpoint can be written: ",
                     jobs_.failure() ? jobs_.failure()->what() : "the store is closing"));
    return;
  }
  constexpr std::uint64_t kRecordsOverhead = 256;
  flight.log_bytes = payload_bytes(change) + kRecordsOverhead;
  log_bytes_ += flight.log_bytes;
  ++flight.unanswered;
  storage_->send(LoggedChange{ticket, std::move(change)});
}

bool Coordinator::must_pause(const AnyCall& call) const {
  if (shutting_down_ || failure_ || std::holds_alternative<CallPtr<JobRequest>>(call)) return false;
  const bool changes = std::holds_alternative<CallPtr<Change>>(call) ||
                       std::holds_alternative<CallPtr<Resolve>>(call);
  return restore_step_ != RestoreStep::none || (changes && log_is_full() && !jobs_.failure());
}

void Coordinator::expire_paused(Clock::time_point now) {
  std::erase_if(paused_, [&](const AnyCall& call) {
    CallState& state = state_of(call);
    if (state.deadline > now && !state.abandoned()) return false;
    // Not a timeout, which would tell the client that an earlier attempt was withdrawn too.
    state.finish_part(
        Error(ErrorKind::unavailable,
              restore_step_ != RestoreStep::none
                  ? "the store is still being restored"
                  : "the log is full, and the checkpoint that cuts it is still running"));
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
  if (!settings_.storage.has_checkpoints()) return;
  if (restore_step_ == RestoreStep::quieting && staging_.empty() && held_.empty()) record_restore();
  while (!paused_.empty() && !must_pause(paused_.front())) {
    const AnyCall call = std::move(paused_.front());
    paused_.pop_front();
    admit(call);
  }
  while (const CheckpointJobs::Job* const job = jobs_.start_next(catalog().version, log_bytes_)) {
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
      jobs_.finish(std::nullopt, {});
    } else {
      begin_checkpoint();
    }
  }
}

// The marker goes into each shard's queue between the same two changes.
void Coordinator::begin_checkpoint() {
  using Source = BeginTask::Source;
  CheckpointJobs::Job& job = *jobs_.running();
  job.checkpoint.version = catalog().version;
  BeginTask task{storage_->make_snapshot(), lead_.manifest(), job.request.extra, {}, job.progress};
  task.snapshot->full = job.request.full || next_is_full_;
  task.manifest.store = store_;
  task.manifest.history = history_;
  task.manifest.automatic = job.automatic;
  const auto mark = [&](Source source, ShardName shard) {
    send_to(shard, MarkTask{task.snapshot, task.sources.size()});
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
  const CutTask cut{catalog().version, MarkTask{task.snapshot, task.sources.size()}};
  const bool has_log = !settings_.storage.data_dir.empty();
  if (has_log) task.sources.push_back({Source::Kind::log});
  storage_->send(std::move(task));
  if (has_log) storage_->send(cut);
  log_bytes_at_marker_ = log_bytes_;
}

void Coordinator::on_news(const JobNews& news) {
  CheckpointJobs::Job& job = *jobs_.running();
  switch (news.kind) {
    case JobNews::Kind::started:
      jobs_.note_started();
      break;
    case JobNews::Kind::must_be_full:
      next_is_full_ = true;
      begin_checkpoint();
      break;
    case JobNews::Kind::written:
      finish_checkpoint(news);
      break;
    case JobNews::Kind::verified:
      job.checkpoint = news.checkpoint;
      restore_to_ = news.stamp;
      news.failure ? finish_restore(news.failure) : void(restore_step_ = RestoreStep::quieting);
      break;
    case JobNews::Kind::recorded:
      news.failure ? finish_restore(news.failure) : reload();
      break;
    case JobNews::Kind::reloaded:
      if (news.failure) {
        fail({ErrorKind::unavailable,
              concat(
                  "the restore was recorded but could not be loaded, so the store serves no more ",
                  "until it is opened again: ", news.failure->what())});
      } else {
        storage_->adopt(*news.state);
        resume(*news.state, *storage_);
      }
      finish_restore(news.failure ? failure_ : std::nullopt);
      break;
  }
  advance();
}

void Coordinator::finish_checkpoint(const JobNews& news) {
  CheckpointJobs::Job& job = *jobs_.running();
  if (!news.failure) {
    job.checkpoint = news.checkpoint;
    next_is_full_ = news.next_is_full;
    log_bytes_ -= log_bytes_at_marker_;
    return jobs_.finish(std::nullopt, news.when);
  }
  const Error failure(news.failure->kind() == ErrorKind::out_of_capacity ? news.failure->kind()
                                                                         : ErrorKind::unavailable,
                      concat("the checkpoint of version ", job.checkpoint.version,
                             " failed: ", news.failure->what()));
  if (job.automatic && !jobs_.failure()) storage_->warn(failure.what());
  jobs_.finish(failure, news.when);
}

// No change is between its arrival and the log now, and new calls wait.
void Coordinator::record_restore() {
  const bool stands_there =
      restore_to_.version == catalog().version && history_.contains(restore_to_);
  const bool wanted = !stands_there && !failure_;
  storage_->send(RecordRestoreTask{wanted, history_});
  restore_step_ = RestoreStep::replacing;
  if (!wanted) finish_restore(failure_);
}

void Coordinator::reload() {
  carry_out(lead_.withdraw_all(
      {ErrorKind::rolled_back,
       concat("the store was restored to version ", restore_to_.version, " while this push waited"),
       restore_to_.version}));
  for (const WaitingRead& read : std::exchange(waiting_reads_, {})) paused_.push_back(read.call);
  ReloadTask task{{settings_.tables}, jobs_.running()->progress};
  for (const TableInfo* table : catalog().tables()) task.layouts.tables.push_back(table->spec);
  storage_->stop_all_shards();
  storage_->send(std::move(task));
}

void Coordinator::finish_restore(std::optional<Error> failure) {
  restore_step_ = RestoreStep::none;
  jobs_.running()->restored_to = stamp();
  jobs_.finish(std::move(failure), {});
}

StorageStatus Coordinator::storage_status() {
  const StorageSettings& storage = settings_.storage;
  return {durability_name(storage.data_dir.empty() ? Durability::checkpoint : storage.durability),
          log_bytes_,
          storage.checkpoint_dir,
          jobs_.covered(),
          jobs_.running() != nullptr,
          jobs_.failure() ? jobs_.failure()->what() : ""};
}

}  // namespace embank
