#include "actors/durability/checkpoint_controller.h"

#include "base/wall_time.h"

namespace embank {

void CheckpointController::open_epoch(const std::optional<Base>& base) {
  jobs_.reset(node_.version(), base ? std::optional(base->version) : std::nullopt);
  next_is_full_ = !base || base->chain_is_long;
  created_ = base ? base->created : "";
  published_ = 0;
  keeps_logs_ = false;
}

void CheckpointController::start(Clock::time_point now) {
  CheckpointJobs::Job& job = *jobs_.running();
  // After a restore, the job's extra values would belong to rows that are gone.
  if (auto refusal = node_.failure ? node_.failure : node_.rollback_since(job.seen)) {
    return jobs_.finish(std::move(refusal), {});
  }
  job.checkpoint.version = node_.version();
  const bool is_covered = node_.version() == jobs_.covered().value_or(0);
  if (job.request.kind != JobRequest::Kind::last || !is_covered) return begin(now);
  checkpointer_.send(SealTask{membership_.all_have_fitted()});
}

void CheckpointController::begin(Clock::time_point now) {
  if (const std::string absent = membership_.absentees(); !absent.empty()) {
    return finish({.failure = Error(ErrorKind::unavailable, absent), .when = now});
  }
  CheckpointJobs::Job& job = *jobs_.running();
  job.checkpoint.version = node_.version();  // It may have moved on, if this is a second try.
  // A member can add only to the checkpoint that it last wrote or loaded, or to a later one.
  const bool full = job.request.full || next_is_full_ ||
                    membership_.newest_checkpoint() > jobs_.covered().value_or(0);
  BeginTask task = checkpointer_.describe_checkpoint(derive_key(~node_.incarnation, ++begun_), full,
                                                     job.progress);
  task.extra = job.request.extra;
  task.manifest.automatic = job.automatic;
  task.was_asked_to_be_full = job.request.full;
  task.is_last = job.request.kind == JobRequest::Kind::last;
  marker_ = {task.manifest.id, node_.version(), full ? std::nullopt : jobs_.covered()};
  membership_.await_files(true);
  checkpointer_.begin(std::move(task));
}

void CheckpointController::on_news(const JobNews& news) {
  if (news.kind == JobNews::Kind::started) return jobs_.note_started();
  if (news.kind == JobNews::Kind::sealed) return jobs_.finish(std::nullopt, news.when);
  if (news.kind != JobNews::Kind::must_be_full) return finish(news);
  next_is_full_ = base_is_lost_ = true;
  begin(news.when);
}

void CheckpointController::finish(const JobNews& news) {
  CheckpointJobs::Job& job = *jobs_.running();
  const std::optional<Marker> marker = std::exchange(marker_, std::nullopt);
  if (marker) membership_.await_files(false);
  if (!news.failure) {
    wal_.cover(news.checkpoint.version, news.id);
    // With no log, only another checkpoint can keep what was decided meanwhile.
    if (wal_.is_lost() && node_.version() > news.checkpoint.version) jobs_.request_checkpoint();
    published_ = marker.value().checkpoint;
    keeps_logs_ = news.keeps_log;
    base_is_lost_ = false;
    next_is_full_ = news.next_is_full;
    created_ = news.checkpoint.created;
    job.checkpoint = news.checkpoint;
    return jobs_.finish(std::nullopt, news.when);
  }
  // The failed checkpoint may be in the folder all the same, and a member may start from it.
  if (marker && !membership_.others().empty()) next_is_full_ = true;
  const bool is_full_disk = news.failure->kind() == ErrorKind::out_of_capacity;
  const Error failure(is_full_disk ? ErrorKind::out_of_capacity : ErrorKind::unavailable,
                      concat("the checkpoint of version ", job.checkpoint.version,
                             " failed: ", news.failure->what()));
  if (job.automatic && !jobs_.failure()) node_.context.warn(failure.what());
  const bool is_last = job.request.kind == JobRequest::Kind::last;
  jobs_.finish(is_last ? wal_.failure_to_stop(failure, base_is_lost_) : failure, news.when);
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
  std::uint64_t bytes = wal_.bytes();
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
