#include "actors/durability/restore_controller.h"

namespace embank {

void RestoreController::start() {
  const CheckpointJobs::Job& job = *jobs_.running();
  // A job that was asked for begins only while a call waits for it.
  if (!job.waiters.empty()) {
    const std::shared_ptr<const ClientLink> link = job.waiters.front()->connection.lock();
    caller_ = job.waiters.front()->author;
    is_embedded_ = link && link->address.empty();
  }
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
    newest_is_whole_ = news.has_base;
    gives_state_up_ = false;
    if (job.request.kind == JobRequest::Kind::restore && !job.request.restore.force)
      guard_.emplace(node_, pipeline_.writers(), news.manifest, caller_, job.request.restore);
    guarding_since_.reset();
    step_ = guard_ ? Step::guarding : Step::quieting;
  } else if (news.kind == JobNews::Kind::recorded) {
    replace();
  } else {
    job.restored_to = node_.stamp();
    step_ = Step::rejoining;
  }
}

void RestoreController::advance(bool members_are_settled) {
  if (step_ == Step::guarding) wait_for_guard();
  // It goes round again if an undo checkpoint fails at once, and the restore is forced.
  do {
    if (step_ == Step::quieting && pipeline_.is_quiet()) {
      step_ = Step::probing;
      wal_.probe();
    }
    if (step_ == Step::probing && pipeline_.is_quiet() && wal_.is_quiet()) record();
  } while (step_ == Step::quieting && pipeline_.is_quiet());
  if (step_ == Step::rejoining && (members_are_settled || node_.shutting_down))
    finish(std::nullopt);
}

void RestoreController::tick(Clock::time_point now, bool serves) {
  now_ = now;
  if (serves && !serving_since_) {
    serving_since_ = now;
    first_version_ = node_.version();
  }
  if (step_ != Step::guarding) return;
  guarding_since_ = guarding_since_.value_or(now);
  jobs_.running()->progress->advance(1);  // A client gives up on a job that stands still.
}

Clock::time_point RestoreController::next_deadline() const {
  constexpr auto kLookAgain = std::chrono::milliseconds(20);
  if (!now_) return {};
  return step_ == Step::guarding ? *now_ + kLookAgain : Clock::time_point::max();
}

// This spares other clients the pause of a restore that will be refused. The verdict that counts is
// the one in record(), when no change is in flight.
void RestoreController::wait_for_guard() {
  const std::optional<Error> refusal =
      node_.is_stopping() ? node_.stop_reason() : guard_->refusal();
  const bool has_waited = guarding_since_ && *now_ >= *guarding_since_ + kTimeToSettle;
  // A client is in the way only if its host has been heard since the restore was asked for. It may
  // otherwise be the caller's own earlier run, on a host that has vanished.
  const bool is_heard = has_waited && *now_ >= *guarding_since_ + kTimeToSettle +
                                                   std::min(guard_->silence(), kMostSilence);
  if (refusal && (is_heard || node_.is_stopping() || guard_->exceeds_scope())) {
    checkpointer_.send(RecordRestoreTask{false});
    return finish(refusal);
  }
  // Whoever made the changes from before the lead's start may be about to connect again.
  const bool is_too_early =
      !is_embedded_ && !has_waited &&
      guard_->shared_version() < (serving_since_ ? first_version_ : node_.version()) &&
      (!serving_since_ || *now_ < *serving_since_ + kTimeToSettle);
  if (!refusal && !is_too_early) step_ = Step::quieting;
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
  if (guard_ && !refusal && !stands_there) refusal = guard_->refusal();
  const bool wanted = !stands_there && !refusal;
  if (wanted && would_lose_state()) return keep_state();
  checkpointer_.send(RecordRestoreTask{wanted, history});
  step_ = Step::replacing;
  if (!wanted) finish(std::move(refusal));
}

bool RestoreController::would_lose_state() {
  if (jobs_.running()->request.kind == JobRequest::Kind::rollback || gives_state_up_) return false;
  return node_.version() > 0 && !(newest_is_whole_ && jobs_.covered() == node_.version());
}

// Calls wait all the while, so the checkpoint has every change. By going through the probe again,
// the members hear of it before the store is replaced, and delete their logs of those changes.
void RestoreController::keep_state() {
  step_ = Step::keeping;
  checkpoints_.write_undo([this](const std::optional<Error>& failure) {
    step_ = Step::quieting;
    if (!failure) return void(newest_is_whole_ = true);
    if (jobs_.running()->request.restore.force) {
      gives_state_up_ = true;
      return node_.context.warn(concat("the forced restore cannot be undone: ", failure->what()));
    }
    checkpointer_.send(RecordRestoreTask{false});
    finish(Error(failure->kind(),
                 concat("nothing was restored, because the present state could not be kept: ",
                        failure->what(), ". To give that state up, restore with force=True")));
  });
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
  guard_.reset();
  job.restored_to = job.restored_to.value_or(node_.stamp());
  jobs_.finish(std::move(failure));
}

}  // namespace embank
