#pragma once

#include <memory>

#include "net/deadline.h"

namespace embank {

// Threads for calls that wait: it starts one whenever none is idle, and idle ones end after a
// while. Safe for many threads.
class ThreadPool {
 public:
  ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  // It does not wait for tasks that are running.
  ~ThreadPool();

  // The task must not throw. This throws unavailable if no thread can be started.
  void post(std::function<void()> task);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Runs leg(i, its deadline) for each i below `count`, all at once, and returns when all have ended.
// If one throws, the others are interrupted, and the gravest error is thrown.
void fan_out(ThreadPool& waiters, std::size_t count, const Deadline& deadline,
             const std::function<void(std::size_t, const Deadline&)>& leg);

}  // namespace embank
