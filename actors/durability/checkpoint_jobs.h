#pragma once

#include <deque>

#include "actors/call.h"
#include "base/progress.h"

namespace embank {

// The queue of checkpoints, restores and untags, of which one runs at a time. It adds the automatic
// checkpoints as they fall due, and answers the calls that poll a job.
class CheckpointJobs {
 public:
  struct Job {
    JobRequest request;
    bool automatic = false;
    JobState state = JobState::queued;
    Stamp seen;  // The newest that its caller had seen.
    std::optional<Stamp> restored_to;
    CheckpointInfo checkpoint;
    std::optional<Error> failure;
    std::shared_ptr<Progress> progress = std::make_shared<Progress>();
    std::vector<CallPtr<JobRequest>> waiters;
    Clock::time_point asked_until;  // The deadline of the latest call that polled it.

    bool restores() const {
      return request.kind == JobRequest::Kind::restore ||
             request.kind == JobRequest::Kind::rollback;
    }
  };

  explicit CheckpointJobs(StorageSettings settings);

  // The store has been loaded, and stands at `version`.
  void reset(Version version, std::optional<Version> checkpoint);

  void submit(const CallPtr<JobRequest>& call);

  // Makes the next job that is due the running one. False if there is none, or one still runs.
  bool start_next(Version version, std::uint64_t log_bytes);
  Job* running() { return running_.get(); }
  bool is_running() const { return running_ != nullptr; }

  // Makes a rollback the running job. No other may be running.
  void start_rollback();
  // Makes an automatic checkpoint due.
  void request_checkpoint();
  // Ends the pause after a failure, because its cause may be over.
  void retry_now();

  void note_started();
  // A checkpoint of that version was published, so an earlier failure is over.
  void note_written(Version version);
  // A checkpoint failed. No automatic one is tried until some time after `now`.
  void note_failure(const Error& failure, Clock::time_point now);
  // Ends the running job.
  void finish(std::optional<Error> failure);

  // Fails the jobs that have not begun. Only the last checkpoint, which closes the store, may run.
  void shut_down(const Error& reason);

  void tick(Clock::time_point now);
  Clock::time_point next_deadline() const;

  // The version of the newest checkpoint.
  std::optional<Version> covered() const { return covered_; }
  const std::optional<Error>& failure() const { return failure_; }

 private:
  bool automatic_is_due(Version version, std::uint64_t log_bytes);
  void close(const std::shared_ptr<Job>& job, std::optional<Error> failure);
  // Answers each call whose awaited state the job has reached, or whose time is up.
  void answer(Job& job, Clock::time_point now = Clock::time_point::min()) const;

  StorageSettings settings_;
  std::deque<std::shared_ptr<Job>> requested_;
  std::deque<std::shared_ptr<Job>> finished_;  // The latest, which may still be polled.
  std::shared_ptr<Job> running_;
  std::optional<Version> covered_;
  Version counted_ = 0;  // The version that every_versions counts from.
  bool is_due_ = false;
  std::optional<Clock::time_point> timer_;
  std::optional<Error> failure_;
  std::optional<Clock::time_point> retry_at_;
  Clock::duration pause_{};
  bool shutting_down_ = false;
};

}  // namespace embank
