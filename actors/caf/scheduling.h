// How the workers share the actors. Only engine.cpp includes this.
#pragma once

#include <caf/actor_system.hpp>
#include <caf/policy/unprofiled.hpp>
#include <caf/scheduler/coordinator.hpp>

#include "actors/caf/supervisor.h"
#include "actors/caf/waiting_line.h"
#include "base/poller.h"

namespace embank {

// A scheduling policy with one queue for all workers, which one idle worker polls for a moment.
// CAF's work stealing is not used because it wakes more slowly, and burns CPU while idle.
class SharedQueue final : public caf::policy::unprofiled {
 public:
  struct coordinator_data {  // NOLINT(readability-identifier-naming): CAF's name.
    explicit coordinator_data(caf::scheduler::abstract_coordinator*) {}

    void push(caf::resumable* actor) {
      std::unique_lock lock(mutex);
      try {
        actors.push(actor);
      } catch (...) {
        // CAF believes that the actor is scheduled, so it would never run again.
        if (supervisor == nullptr) throw;
        supervisor->report_death("the scheduler", std::current_exception());
      }
      waiting = actors.size();
      const bool needs_sleeper = actors.size() > (is_polled ? 1 : 0);
      lock.unlock();
      if (needs_sleeper) filled.notify_one();
    }

    void hurry(caf::resumable* actor) {
      if (waiting.load(std::memory_order_relaxed) < 2) return;
      const std::lock_guard lock(mutex);
      actors.hurry(actor);
    }

    caf::resumable* pop() {
      std::unique_lock lock(mutex);
      if (actors.empty() && !std::exchange(is_polled, true)) {
        lock.unlock();
        poller.poll([this] { return waiting.load(std::memory_order_relaxed) > 0; });
        lock.lock();
        is_polled = false;
      }
      filled.wait(lock, [this] { return !actors.empty(); });
      caf::resumable* const actor = actors.pop();
      waiting = actors.size();
      return actor;
    }

    std::mutex mutex;
    std::condition_variable filled;
    WaitingLine<caf::resumable*> actors;
    std::atomic<std::size_t> waiting = 0;
    bool is_polled = false;
    Poller poller;
    Supervisor* supervisor = nullptr;  // Set before the store's first actor is spawned.
  };

  struct worker_data {  // NOLINT(readability-identifier-naming): CAF's name.
    explicit worker_data(caf::scheduler::abstract_coordinator*) {}
  };

  void central_enqueue(auto* scheduler, caf::resumable* actor) { d(scheduler).push(actor); }
  void external_enqueue(auto* worker, caf::resumable* actor) { d(worker->parent()).push(actor); }
  void internal_enqueue(auto* worker, caf::resumable* actor) { external_enqueue(worker, actor); }
  void resume_job_later(auto* worker, caf::resumable* actor) { external_enqueue(worker, actor); }
  caf::resumable* dequeue(auto* worker) { return d(worker->parent()).pop(); }

  // CAF calls these two after the workers have ended, so they need no lock.
  void foreach_resumable(auto*, auto) {}
  void foreach_central_resumable(auto* scheduler, auto visit) {
    while (!d(scheduler).actors.empty()) visit(d(scheduler).actors.pop());
  }
};

}  // namespace embank
