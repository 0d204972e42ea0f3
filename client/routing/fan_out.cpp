#include "client/routing/fan_out.h"

#include <atomic>
#include <deque>
#include <thread>
#include <utility>

#include "base/text.h"

namespace embank {
namespace {

constexpr auto kLongestIdle = std::chrono::seconds(30);

struct Interrupted {};

int severity(const std::exception_ptr& failure) {
  if (!failure) return 0;
  try {
    std::rethrow_exception(failure);
  } catch (const Interrupted&) {
    return 0;
  } catch (const Error& error) {
    return error.kind() == ErrorKind::rolled_back ? 2 : 1;
  } catch (...) {
    return 3;  // The user's own interruption.
  }
}

}  // namespace

struct ThreadPool::State {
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
    try {
      std::thread([state = state_] { state->work(); }).detach();
    } catch (const std::system_error& error) {
      throw Error(ErrorKind::unavailable, concat("cannot start a thread: ", error.what()));
    }
    ++state_->idle;
  }
  state_->tasks.push_back(std::move(task));
  lock.unlock();
  state_->changed.notify_one();
}

void fan_out(ThreadPool& waiters, std::size_t count, const Deadline& deadline,
             const std::function<void(std::size_t, const Deadline&)>& leg) {
  if (count <= 1) return count == 1 ? leg(0, deadline) : void();
  std::mutex mutex;
  std::condition_variable changed;
  std::size_t running = 0;
  std::atomic<bool> failed = false;
  std::vector<std::exception_ptr> failures(count + 1);
  const auto guarded = [&](std::size_t slot, const auto& work) {
    try {
      work();
    } catch (...) {
      failures[slot] = std::current_exception();
      failed = true;
    }
  };
  const auto check_others = [&] {
    if (failed) throw Interrupted();
  };

  // Only the calling thread may run the user's check.
  const Deadline elsewhere = deadline.checked_by(check_others);
  guarded(1, [&] {
    for (std::size_t i = 1; i < count; ++i) {
      const std::lock_guard lock(mutex);
      waiters.post([&, i] {
        guarded(i + 1, [&] { leg(i, elsewhere); });
        const std::lock_guard ending(mutex);
        --running;
        changed.notify_one();
      });
      ++running;
    }
    leg(0, deadline.checked_by([&] {
      deadline.check_interrupt();
      check_others();
    }));
  });
  std::unique_lock lock(mutex);
  while (!changed.wait_for(lock, Deadline::kLongestSlice, [&] { return running == 0; })) {
    lock.unlock();
    if (!failed) guarded(0, [&] { deadline.check_interrupt(); });
    lock.lock();
  }
  if (failed) std::rethrow_exception(*std::ranges::max_element(failures, {}, severity));
}

}  // namespace embank
