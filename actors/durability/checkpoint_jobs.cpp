#include "actors/durability/checkpoint_jobs.h"

namespace embank {
namespace {

using Kind = JobRequest::Kind;

constexpr std::size_t kMostJobs = 4096;
constexpr Clock::duration kPatience = std::chrono::minutes(1);
constexpr Clock::duration kFirstPause = std::chrono::milliseconds(250);
constexpr Clock::duration kLongestPause = std::chrono::seconds(10);

}  // namespace

CheckpointJobs::CheckpointJobs(StorageSettings settings) : settings_(std::move(settings)) {
  if (!settings_.has_checkpoints()) settings_.every.reset();
}

void CheckpointJobs::reset(Version version, std::optional<Version> checkpoint) {
  counted_ = version;
  covered_ = checkpoint;
}

void CheckpointJobs::submit(const CallPtr<JobRequest>& call) {
  std::shared_ptr<Job> job;
  for (const auto* jobs : {&requested_, &finished_}) {
    const auto found = std::ranges::find(*jobs, call->request.job,
                                         [](const auto& each) { return each->request.job; });
    if (found != jobs->end()) job = *found;
  }
  if (!job && call->request.kind == Kind::await) {
    return call->finish_part(
        Error(ErrorKind::unavailable, "the node knows of no such job: it may have been restarted"));
  }
  if (!job) {
    job = requested_.emplace_back(
        std::make_shared<Job>(Job{call->request, call->request.kind == Kind::last}));
    job->seen = call->seen;
  }
  job->asked_until = call->deadline;
  job->waiters.push_back(call);
  answer(*job);
}

void CheckpointJobs::close(const std::shared_ptr<Job>& job, std::optional<Error> failure) {
  job->state = JobState::done;
  job->failure = std::move(failure);
  job->request.extra.clear();
  answer(*job);
  if (std::erase(requested_, job) > 0) finished_.push_back(job);
  if (finished_.size() > kMostJobs) finished_.pop_front();
}

void CheckpointJobs::answer(Job& job, Clock::time_point now) const {
  std::erase_if(job.waiters, [&](const CallPtr<JobRequest>& call) {
    if (job.state < call->request.until && call->deadline > now && !call->abandoned()) return false;
    const Job& working = job.state == JobState::queued && running_ ? *running_ : job;
    call->reply.state = job.state;
    call->reply.progress = working.progress->done;
    call->reply.checkpoint = job.checkpoint;
    call->reply.stamp = job.restored_to.value_or(call->reply.stamp);
    call->finish_part(job.failure);
    return true;
  });
}

bool CheckpointJobs::automatic_is_due(Version version, std::uint64_t log_bytes) {
  if (shutting_down_ || retry_at_ || !settings_.has_checkpoints()) return false;
  if (log_bytes > settings_.least_log_limit()) return true;
  const std::optional<std::uint64_t>& every = settings_.every_versions;
  const bool due = std::exchange(is_due_, false) || (every && version / *every > counted_ / *every);
  if (due) counted_ = version;
  return due && version != covered_.value_or(0);
}

bool CheckpointJobs::start_next(Version version, std::uint64_t log_bytes) {
  if (running_) return false;
  // A job whose caller has gone is not begun.
  const auto next = std::ranges::find_if(requested_, [&](const auto& job) {
    if (job->state != JobState::queued) return false;
    answer(*job);
    return !job->waiters.empty();
  });
  if (next == requested_.end() && !automatic_is_due(version, log_bytes)) return false;
  running_ = next != requested_.end()
                 ? *next
                 : std::make_shared<Job>(Job{JobRequest{Kind::checkpoint}, true});
  running_->state = JobState::running;
  return true;
}

void CheckpointJobs::start_rollback() {
  running_ = std::make_shared<Job>(Job{JobRequest{Kind::rollback}, true, JobState::running});
}

void CheckpointJobs::request_checkpoint() {
  is_due_ = true;
  retry_at_.reset();
}

void CheckpointJobs::retry_now() {
  retry_at_.reset();
  if (is_due_) failure_.reset();
}

void CheckpointJobs::note_started() {
  running_->state = JobState::started;
  answer(*running_);
}

void CheckpointJobs::note_written(Version version) {
  covered_ = version;
  failure_.reset();
  pause_ = {};
  retry_at_.reset();
}

void CheckpointJobs::note_failure(const Error& failure, Clock::time_point now) {
  failure_ = failure;
  pause_ = std::clamp(2 * pause_, kFirstPause, kLongestPause);
  retry_at_ = now + pause_;
  if (running_->automatic) is_due_ = true;
}

void CheckpointJobs::finish(std::optional<Error> failure) {
  close(std::exchange(running_, nullptr), std::move(failure));
}

void CheckpointJobs::shut_down(const Error& reason) {
  shutting_down_ = true;
  for (const auto& job : std::deque(requested_)) {
    if (job != running_ && job->request.kind != Kind::last) close(job, reason);
  }
}

void CheckpointJobs::tick(Clock::time_point now) {
  for (const auto& job : std::deque(requested_)) {
    answer(*job, now);
    if (job == running_ || now - kPatience < job->asked_until) continue;
    close(job, Error(ErrorKind::timeout, "the job was dropped, because nobody asked after it"));
  }
  if (retry_at_ <= now) retry_at_.reset();
  if (!settings_.every || timer_ > now) return;
  is_due_ = is_due_ || timer_.has_value();
  timer_ = now + *settings_.every;
}

Clock::time_point CheckpointJobs::next_deadline() const {
  auto earliest = retry_at_.value_or(Clock::time_point::max());
  // The first tick sets the timer.
  if (settings_.every) earliest = std::min(earliest, timer_.value_or(Clock::time_point()));
  for (const auto& job : requested_) {
    for (const auto& call : job->waiters) earliest = std::min(earliest, call->deadline);
  }
  return earliest;
}

}  // namespace embank
