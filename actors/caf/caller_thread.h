#pragma once

#include <caf/actor_system.hpp>
#include <caf/execution_unit.hpp>
#include <caf/scheduler/abstract_coordinator.hpp>

#include "base/cpu.h"
#include "core/requests/requests.h"

namespace embank {

// Runs the idle actors that a message wakes on the sender's thread. Waking a worker, and then the
// sender again, would cost more than a small request's whole work.
class CallerThread final : public caf::execution_unit {
 public:
  // Past the first `most` actors, each goes to the workers as soon as it is woken.
  explicit CallerThread(caf::actor_system& system, std::size_t most = ~std::size_t{0})
      : execution_unit(&system), most_(most) {}

  void exec_later(caf::resumable* actor) override {
    if (ready_.size() == most_) return system().scheduler().enqueue(actor);
    // The first actor runs again as soon as it is answered. If answers piled up in its mailbox, one
    // turn would not empty that, and a worker would have to be woken for the rest.
    const bool is_answered = !ready_.empty() && actor == ready_.front();
    try {
      ready_.insert(is_answered ? ready_.begin() + turn_ + 1 : ready_.end(), actor);
    } catch (const std::bad_alloc&) {
      system().scheduler().enqueue(actor);
    }
  }

  // Runs the first actor, and one in every `ways` of those that it wakes. Workers run the others.
  void run(std::size_t ways = 1) {
    // Each turn handles one message. After this time, the workers take over what is left.
    const Clock::time_point until = Clock::now() + std::chrono::microseconds(250);
    const StandardFloatMode float_mode;
    for (; turn_ < std::ssize(ready_); ++turn_) {
      if (turn_ == 1) share_out(ways);
      caf::resumable* const actor = ready_[turn_];
      if (Clock::now() > until || actor->resume(this, 1) == caf::resumable::resume_later) {
        system().scheduler().enqueue(actor);
      } else {
        intrusive_ptr_release(actor);
      }
    }
  }

 private:
  void share_out(std::size_t ways) {
    const std::size_t kept = 1 + (ready_.size() + ways - 2) / ways;
    for (; ready_.size() > kept; ready_.pop_back()) system().scheduler().enqueue(ready_.back());
  }

  std::size_t most_;
  std::ptrdiff_t turn_ = 0;
  std::vector<caf::resumable*> ready_;
};

}  // namespace embank
