#pragma once

#include <functional>
#include <memory>

namespace embank {

// Threads for tasks that mostly wait, such as calls to other nodes. No task queues behind another:
// a thread is started whenever none is idle, and ends after idling for a while. Thread-safe.
class ThreadPool {
 public:
  ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  // Does not wait for the tasks that are running.
  ~ThreadPool();

  // The task must not throw. Throws std::system_error if no thread can be started.
  void post(std::function<void()> task);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace embank
