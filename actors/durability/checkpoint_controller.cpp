#include "actors/durability/checkpoint_controller.h"

#include "base/wall_time.h"
#include "core/specs/spec_rules.h"

namespace embank {
namespace {

// A name that no table has gets the origin 0.
std::vector<SavedTable> with_origins(std::vector<SavedTable> tables, const Manifest& manifest) {
  std::map<std::string, TableId> origins;
  for (const StoredTable& table : manifest.tables) origins[table.spec.name] = table.origin;
  for (SavedTable& table : tables) table.origin = origins[table.name];
  return tables;
}

void check_job(const JobRequest& request) {
  if (request.purpose >= CheckpointPurpose::undo) {
    throw invalid_argument("a checkpoint's purpose must be plain, save or backup");
  }
  if (request.tag) check_name("tag", *request.tag);
  for (const SavedTable& table : request.saved_tables) {
    if (!table.name.empty()) check_name("table", table.name);
  }
}

}  // namespace

void CheckpointController::open_epoch(const std::optional<Base>& base) {
  jobs_.reset(node_.version(), base ? std::optional(base->version) : std::nullopt);
  next_is_full_ = !base;
  chain_is_long_ = base && base->chain_is_long;
  created_ = base ? base->created : "";
  published_ = 0;
  keeps_logs_ = false;
}

void CheckpointController::start(Clock::time_point now) {
  CheckpointJobs::Job& job = *jobs_.running();
  if (node_.failure) return fail(*node_.failure, now);
  if (auto refusal = failure_of([&] { check_job(job.request); })) return jobs_.finish(refusal);
  if (job.request.kind == JobRequest::Kind::untag) {
    return checkpointer_.send(UntagTask{job.request.tag.value_or("")});
  }
  // After a restore, the job's extra values would belong to rows that are gone.
  if (auto refusal = node_.rollback_since(job.seen)) return jobs_.finish(std::move(refusal));
  const bool is_covered = node_.version() == jobs_.covered().value_or(0);
  if (job.request.kind != JobRequest::Kind::last || !is_covered) return begin(now);
  checkpointer_.send(SealTask{membership_.all_have_fitted()});
}

void CheckpointController::write_undo(std::function<void(const std::optional<Error>&)> done) {
  undo_done_ = std::move(done);
  begin({});
}

void CheckpointController::begin(Clock::time_point now) {
  if (const std::string absent = membership_.absentees(); !absent.empty()) {
    return finish({.failure = Error(ErrorKind::unavailable, absent), .when = now});
  }
  CheckpointJobs::Job& job = *jobs_.running();
  const bool is_undo = is_writing_undo();
  if (!is_undo) job.checkpoint.version = node_.version();
  // A member can add only to the checkpoint that it last wrote or loaded, or to a later one.
  // Calls wait for an undo checkpoint, so that is an increment even of a long chain.
  const bool full = job.request.full || next_is_full_ || (chain_is_long_ && !is_undo) ||
                    membership_.newest_checkpoint() > jobs_.covered().value_or(0);
  BeginTask task = checkpointer_.describe_checkpoint(derive_key(~node_.incarnation, ++begun_), full,
                                                     job.progress);
  task.extra = job.request.extra;
  task.tag = job.request.tag;
  task.manifest.automatic = job.automatic || is_undo;
  task.manifest.purpose = is_undo ? CheckpointPurpose::undo : job.request.purpose;
  if (job.request.purpose == CheckpointPurpose::save) {
    task.manifest.saved_tables = with_origins(job.request.saved_tables, task.manifest);
  } else if (task.extra.contains(kTorchState)) {
    task.manifest.purpose = CheckpointPurpose::save;
  }
  task.was_asked_to_be_full = job.request.full;
  task.is_last = job.request.kind == JobRequest::Kind::last;
  marker_ = {task.manifest.id, node_.version(), full ? std::nullopt : jobs_.covered()};
  membership_.await_files(true);
  checkpointer_.begin(std::move(task));
}

void CheckpointController::on_news(const JobNews& news) {
  if (news.kind == JobNews::Kind::started) return jobs_.note_started();
  if (news.kind == JobNews::Kind::sealed || news.kind == JobNews::Kind::untagged) {
    return jobs_.finish(news.failure);
  }
  if (news.kind != JobNews::Kind::must_be_full) return finish(news);
  next_is_full_ = base_is_lost_ = true;
  begin(news.when);
}

void CheckpointController::finish(const JobNews& news) {
  const std::optional<Marker> marker = std::exchange(marker_, std::nullopt);
  if (marker) membership_.await_files(false);
  std::optional<Error> failure = news.failure;
  if (!failure) {
    wal_.cover(news.checkpoint.version, news.id);
    jobs_.note_written(news.checkpoint.version);
    // With no log, only another checkpoint can keep what was decided meanwhile.
    if (wal_.is_lost() && node_.version() > news.checkpoint.version) jobs_.request_checkpoint();
    published_ = marker.value().checkpoint;
    keeps_logs_ = news.keeps_log;
    base_is_lost_ = false;
    next_is_full_ = !news.has_base;
    chain_is_long_ = news.chain_is_long;
    created_ = news.checkpoint.created;
  } else {
    // The failed checkpoint may be in the folder all the same, and a member may start from it.
    const bool was_begun = marker && news.kind != JobNews::Kind::refused;
    if (was_begun && !membership_.others().empty()) next_is_full_ = true;
    const bool is_full_disk = failure->kind() == ErrorKind::out_of_capacity;
    failure = Error(is_full_disk ? ErrorKind::out_of_capacity : ErrorKind::unavailable,
                    concat("the checkpoint of version ", marker ? marker->version : node_.version(),
                           " failed: ", failure->what()));
  }
  is_writing_undo() ? std::exchange(undo_done_, nullptr)(failure) : finish_job(news, failure);
}

void CheckpointController::finish_job(const JobNews& news, const std::optional<Error>& failure) {
  CheckpointJobs::Job& job = *jobs_.running();
  if (news.kind == JobNews::Kind::refused) return jobs_.finish(news.failure);
  if (failure) {
    if (job.automatic && !jobs_.failure()) node_.context.warn(failure->what());
    const bool is_last = job.request.kind == JobRequest::Kind::last;
    return fail(is_last ? wal_.failure_to_stop(*failure, base_is_lost_) : *failure, news.when);
  }
  job.checkpoint = news.checkpoint;
  if (!news.tag_failure) return jobs_.finish(std::nullopt);
  jobs_.finish(Error(news.tag_failure->kind(),
                     concat("the checkpoint of version ", news.checkpoint.version,
                            " was written, but not its tag: ", news.tag_failure->what())));
}

void CheckpointController::fail(const Error& failure, Clock::time_point now) {
  jobs_.note_failure(failure, now);
  jobs_.finish(failure);
}

void CheckpointController::take_files(NodeNumber node, NodeFiles files) {
  if (!marker_ || files.checkpoint != marker_->checkpoint) return;
  if (!std::exchange(membership_[node].owes_files, false)) return;
  files.node = node;
  if (!files.failure.empty())
    files.failure = node_.settings.cluster.describe(node) + ": " + files.failure;
  checkpointer_.send(std::move(files));
}

void CheckpointController::fail_member(NodeNumber node, const std::string& why) {
  if (marker_) take_files(node, {.checkpoint = marker_->checkpoint, .failure = why});
}

void CheckpointController::inform(NodeNumber node, Append& append) const {
  append.marker = marker_;
  if (append.marker) append.marker->owed = membership_[node].owes_files;
  append.published = published_;
  append.keeps_log = keeps_logs_;
  if (jobs_.failure()) append.checkpoint_error = jobs_.failure()->what();
}

std::uint64_t CheckpointController::longest_log() const {
  std::uint64_t bytes = wal_.counted_bytes();
  for (const NodeNumber node : membership_.others()) {
    // A member that has not heard of the latest checkpoint still counts what that covers.
    const Heartbeat& heartbeat = membership_[node].heartbeat;
    if (heartbeat.published == published_) bytes = std::max(bytes, heartbeat.log_bytes);
  }
  return bytes;
}

std::optional<double> CheckpointController::age() const {
  return jobs_.covered() ? std::optional(seconds_since(created_)) : std::nullopt;
}

}  // namespace embank
