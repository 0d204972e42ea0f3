#include "node/dispatch/relay_threads.h"

#include <utility>

#include "core/model/errors.h"
#include "net/background_task.h"

namespace embank {

RelayThreads::~RelayThreads() {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [this] { return busy_ == 0; });
}

void RelayThreads::run(Task task, bool is_known_to_wait) {
  const std::lock_guard lock(mutex_);
  if (is_known_to_wait) return start_alone(std::move(task));
  if (taking_turns_ < most_) {
    start([this] { take_turns(); });
    ++taking_turns_;
  }
  queue_.push_back(std::move(task));
}

void RelayThreads::start(std::function<void()> work) {
  start_thread([&] {
    threads_.post([this, work = std::move(work)]() mutable {
      std::exchange(work, nullptr)();
      const std::lock_guard lock(mutex_);
      if (--busy_ == 0) ended_.notify_all();
    });
  });
  ++busy_;
}

void RelayThreads::start_alone(Task task) {
  start([task = std::move(task)] { task([] {}); });
}

void RelayThreads::take_turns() {
  std::unique_lock lock(mutex_);
  while (!queue_.empty() && taking_turns_ <= most_) {
    Task task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    bool is_aside = false;
    std::exchange(task, nullptr)([&] {
      if (!std::exchange(is_aside, true)) step_aside();
    });
    lock.lock();
    taking_turns_ += is_aside;
  }
  --taking_turns_;
}

// The calls in the queue may all need the node that this one waits for. Finding that out a few at
// a time would hold up those that do not.
void RelayThreads::step_aside() {
  const std::lock_guard lock(mutex_);
  --taking_turns_;
  // If there are no more threads, the rest waits for its turn.
  while (!queue_.empty() && !failure_of([&] { start_alone(queue_.front()); })) queue_.pop_front();
}

}  // namespace embank
