#pragma once

#include <memory>
#include <vector>

#include "net/scheduler.h"

namespace embank::testing {

// The threads and the clock of a simulated client. Each thread is a fiber that runs until it waits,
// always in the same order, so a seed reproduces a run. The clock moves only in advance(), so any
// sleep lasts at least until then.
class SimulatedThreads final : public Scheduler {
 public:
  SimulatedThreads();
  SimulatedThreads(const SimulatedThreads&) = delete;
  SimulatedThreads& operator=(const SimulatedThreads&) = delete;
  // Lets time pass until every thread has ended.
  ~SimulatedThreads();

  // The task begins in the next run().
  void start(std::function<void()> task);
  // Runs the threads until each waits or has ended. Throws what a task threw.
  void run();
  void advance(Clock::duration length) { now_ += length; }

  // The waits are only for the threads that this class runs.
  bool wait_for(Clock::duration most, const std::function<bool()>& done);
  bool wait_for(std::condition_variable&, std::unique_lock<std::mutex>& lock, Clock::duration most,
                const std::function<bool()>& done) override;
  void sleep_for(Clock::duration length) override;
  Clock::time_point now() override { return now_; }
  void post(ThreadPool&, std::function<void()> task) override { start(std::move(task)); }

 private:
  class Fiber;

  Clock::time_point now_{std::chrono::hours(1)};
  std::vector<std::unique_ptr<Fiber>> fibers_;
};

}  // namespace embank::testing
