#pragma once

#include "net/scheduler.h"

namespace embank {

// When a call must end. Waits are cut into slices, with a check for interruptions between them.
class Deadline {
 public:
  static constexpr Clock::duration kLongestSlice = std::chrono::milliseconds(50);

  explicit Deadline(Clock::duration timeout, std::function<void()> check_interrupt = {},
                    Scheduler& scheduler = system_scheduler)
      : scheduler_(&scheduler),
        timeout_(timeout),
        at_(now() + timeout),
        check_(std::move(check_interrupt)) {}

  Scheduler& scheduler() const { return *scheduler_; }
  bool passed() const { return now() >= at_; }
  Clock::duration elapsed() const { return timeout_ - (at_ - now()); }
  double timeout_seconds() const { return std::chrono::duration<double>(timeout_).count(); }

  // How long the next wait may be.
  Clock::duration slice() const {
    return std::clamp(at_ - now(), Clock::duration(), kLongestSlice);
  }

  // How long a node may let the call wait: a little less, so that its answer arrives in time.
  Clock::duration time_for_node() const {
    constexpr Clock::duration kMostMargin = std::chrono::milliseconds(200);
    return std::max(at_ - now() - std::min(timeout_ / 10, kMostMargin), Clock::duration());
  }

  // An equal share of the time that is left, for one of several things to try.
  Deadline share(std::size_t ways) const {
    Deadline sooner = *this;
    sooner.at_ -= (at_ - now()) / static_cast<Clock::rep>(ways) * static_cast<Clock::rep>(ways - 1);
    return sooner;
  }

  // A deadline of its own, no later than this one.
  Deadline within(Clock::duration most) const {
    return Deadline(std::clamp(at_ - now(), Clock::duration(), most), check_, *scheduler_);
  }

  Deadline checked_by(std::function<void()> check_interrupt) const {
    Deadline same = *this;
    same.check_ = std::move(check_interrupt);
    return same;
  }

  Deadline extended(Clock::duration grace) const {
    Deadline later = *this;
    later.at_ += grace;
    return later;
  }

  // Throws if the user, or Store::close, wants the call to end.
  void check_interrupt() const {
    if (check_) check_();
  }

  // Sleeps, and says whether another attempt would have time. If not, it sleeps to the end: an
  // attempt with no time left would blame whichever node it asked.
  bool pause(Clock::duration length) const {
    const Clock::time_point end = now() + length;
    while (!passed() && (now() < end || time_for_node() == Clock::duration())) {
      scheduler_->sleep_for(now() < end ? std::min(slice(), end - now()) : slice());
      check_interrupt();
    }
    return !passed();
  }

  // Waits until done() holds. Gives false if the deadline passed first.
  template <class Done>
  bool wait(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, Done done) const {
    while (!done() && !scheduler_->wait_for(changed, lock, slice(), done)) {
      if (passed()) return false;
      lock.unlock();
      check_interrupt();
      lock.lock();
    }
    return true;
  }

 private:
  Clock::time_point now() const { return scheduler_->now(); }

  Scheduler* scheduler_;
  Clock::duration timeout_;
  Clock::time_point at_;
  std::function<void()> check_;
};

}  // namespace embank
