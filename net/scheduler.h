#pragma once

#include <condition_variable>
#include <functional>
#include <thread>

#include "base/thread_pool.h"
#include "core/requests/requests.h"

namespace embank {

// The clock and the threads that a call runs on. The client's retry logic reaches them only here,
// so that the simulator can run it in one thread on a clock of its own. Thread-safe.
class Scheduler {
 public:
  virtual Clock::time_point now() { return Clock::now(); }
  virtual void sleep_for(Clock::duration length) { std::this_thread::sleep_for(length); }
  virtual bool wait_for(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        Clock::duration most, const std::function<bool()>& done) {
    return changed.wait_for(lock, most, std::cref(done));
  }
  virtual void post(ThreadPool& threads, std::function<void()> task) {
    threads.post(std::move(task));
  }
};

inline Scheduler system_scheduler;

}  // namespace embank
