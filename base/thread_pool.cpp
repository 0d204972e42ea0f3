#include "base/thread_pool.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace embank {

struct ThreadPool::State {
  static constexpr auto kLongestIdle = std::chrono::seconds(30);

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> tasks;
  std::size_t idle = 0;
  bool closed = false;

  void work() {
    std::unique_lock lock(mutex);
    while (changed.wait_for(lock, kLongestIdle, [&] { return closed || !tasks.empty(); }) &&
           !tasks.empty()) {
      std::function<void()> task = std::move(tasks.front());
      tasks.pop_front();
      --idle;
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
      ++idle;
    }
    --idle;
  }
};

ThreadPool::ThreadPool() : state_(std::make_shared<State>()) {}

ThreadPool::~ThreadPool() {
  const std::lock_guard lock(state_->mutex);
  state_->closed = true;
  state_->changed.notify_all();
}

void ThreadPool::post(std::function<void()> task) {
  std::unique_lock lock(state_->mutex);
  if (state_->idle <= state_->tasks.size()) {
    std::thread([state = state_] { state->work(); }).detach();
    ++state_->idle;
  }
  state_->tasks.push_back(std::move(task));
  lock.unlock();
  state_->changed.notify_one();
}

}  // namespace embank
