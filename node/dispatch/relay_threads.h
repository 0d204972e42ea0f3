#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "base/thread_pool.h"

namespace embank {

// The threads on which a node routes calls. Calls take turns on a few, in the order of their
// arrival. One that waits, for its round or for a node that is away, has a thread to itself, and so
// holds up no other. Thread-safe.
class RelayThreads {
 public:
  // A task must not throw. It calls `step_aside` on its own thread once it has waited for a while.
  using StepAside = std::function<void()>;
  using Task = std::function<void(const StepAside& step_aside)>;

  explicit RelayThreads(std::size_t taking_turns) : most_(taking_turns) {}
  // Waits for all tasks.
  ~RelayThreads();

  // Throws Error (unavailable) if no thread can be started.
  void run(Task task, bool is_known_to_wait);

 private:
  void start(std::function<void()> work);
  void start_alone(Task task);
  void take_turns();
  void step_aside();

  const std::size_t most_;
  std::mutex mutex_;
  std::condition_variable ended_;
  std::deque<Task> queue_;
  std::size_t taking_turns_ = 0;
  std::size_t busy_ = 0;  // All threads that have work.
  ThreadPool threads_;
};

}  // namespace embank
