#include "actors/durability/restore_controller.h"

namespace embank {

void RestoreController::start() {
  const CheckpointJobs::Job& job = *jobs_.running();
  checkpointer_.send(
      VerifyTask{job.request.which, job.progress, job.request.kind == JobRequest::Kind::rollback});
}

void RestoreController::on_news(const JobNews& news) {
  CheckpointJobs::Job& job = *jobs_.running();
  if (news.kind == JobNews::Kind::verified) job.checkpoint = news.checkpoint;
  if (news.failure) {
    finish(news.kind == JobNews::Kind::reloaded ? node_.failure : news.failure);
  } else if (news.kind == JobNews::Kind::verified) {
    target_ = news.stamp;
    step_ = Step::quieting;
  } else if (news.kind == JobNews::Kind::recorded) {
    replace();
  } else {
    job.restored_to = node_.stamp();
    step_ = Step::rejoining;
  }
}

void RestoreController::advance(bool members_are_settled) {
  if (step_ == Step::quieting && pipeline_.is_quiet()) {
    step_ = Step::probing;
    wal_.probe();
  }
  if (step_ == Step::probing && pipeline_.is_quiet() && wal_.is_quiet()) record();
  if (step_ == Step::rejoining && (members_are_settled || node_.shutting_down))
    finish(std::nullopt);
}

void RestoreController::record() {
  const History& history = node_.identity.history;
  const bool stands_there = target_.version == node_.version() && history.contains(target_) &&
                            jobs_.running()->request.kind != JobRequest::Kind::rollback;
  std::optional<Error> refusal = node_.failure;
  // The restored store begins a segment, and it is better not to start than to find that it cannot.
  if (const std::optional<Error>& blocked = wal_.blocked(); blocked && !refusal && !stands_there) {
    refusal = Error(blocked->kind(), concat("nothing was restored: ", blocked->what()));
  }
  const bool wanted = !stands_there && !refusal;
  checkpointer_.send(RecordRestoreTask{wanted, history});
  step_ = Step::replacing;
  if (!wanted) finish(std::move(refusal));
}

void RestoreController::replace() {
  pipeline_.withdraw_all(
      {ErrorKind::rolled_back,
       concat("the store was restored to version ", target_.version, " while this push waited"),
       target_.version});
  participant_.refuse_for_restore();
  checkpointer_.reload(jobs_.running()->progress);
}

void RestoreController::finish(std::optional<Error> failure) {
  CheckpointJobs::Job& job = *jobs_.running();
  if (failure && job.request.kind == JobRequest::Kind::rollback) {
    node_.context.warn(concat("the cluster cannot go back: ", failure->what()));
    beats_until_rollback_ = 2 * kBeatsUntilDown;
  }
  step_ = Step::none;
  job.restored_to = job.restored_to.value_or(node_.stamp());
  jobs_.finish(std::move(failure));
}

}  // namespace embank
