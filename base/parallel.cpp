#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "base/cpu.h"
#include "base/fork.h"
#include "base/limits.h"
#include "base/poller.h"

namespace embank {
namespace {

constexpr std::size_t kBytesPerThread = std::size_t{512} << 10;
constexpr unsigned kMaxThreads = 16;  // With more, memory bandwidth is the limit.

class Job {
 public:
  Job(std::size_t count, const std::function<void(std::size_t)>& task)
      : count_(count), task_(task) {}

  // A helper that comes late finds nothing left, and never touches `task_`.
  void work() {
    const StandardFloatMode float_mode;
    for (std::size_t index = next_++; index < count_; index = next_++) {
      std::exception_ptr failure;
      try {
        if (index < failed_index_) task_(index);
      } catch (...) {
        failure = std::current_exception();
      }
      const std::lock_guard lock(mutex_);
      if (failure && index < failed_index_) {
        failure_ = std::move(failure);
        failed_index_ = index;
      }
      if (++finished_ == count_) all_finished_.notify_one();
    }
  }

  void wait() {
    thread_local Poller poller;
    if (finished_ != count_) poller.poll([&] { return finished_ == count_; });
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, [&] { return finished_ == count_; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  const std::size_t count_;
  const std::function<void(std::size_t)>& task_;
  std::atomic<std::size_t> next_ = 0;
  std::mutex mutex_;
  std::condition_variable all_finished_;
  std::atomic<std::size_t> finished_ = 0;
  std::exception_ptr failure_;
  std::atomic<std::size_t> failed_index_ = count_;  // The lowest whose task has thrown.
};

// The pool of helper threads. They are started when first needed, and never end.
class Helpers {
 public:
  void invite(const std::shared_ptr<Job>& job, std::size_t wanted) {
    const std::lock_guard lock(mutex_);
    for (; started_ < wanted; ++started_) std::thread([this] { serve(); }).detach();
    for (std::size_t i = 0; i < wanted; ++i) {
      invitations_.push_back(job);
      invited_.notify_one();
    }
    waiting_ = invitations_.size();
  }

 private:
  void serve() {
    Poller poller;
    while (true) {
      // A backward pass makes one short call after another, a table at a time.
      poller.poll([&] { return waiting_ > 0; });
      std::unique_lock lock(mutex_);
      invited_.wait(lock, [&] { return !invitations_.empty(); });
      const std::shared_ptr<Job> job = std::move(invitations_.front());
      invitations_.pop_front();
      waiting_ = invitations_.size();
      lock.unlock();
      job->work();
    }
  }

  std::mutex mutex_;
  std::condition_variable invited_;
  std::deque<std::shared_ptr<Job>> invitations_;
  std::atomic<std::size_t> waiting_ = 0;  // The number of invitations, for polling.
  std::size_t started_ = 0;
};

}  // namespace

std::size_t parallel_width(std::size_t bytes) {
  if (bytes < 2 * kBytesPerThread) return 1;
  // Not a guarded static: a fork while another thread held the guard would hang the child.
  static constinit std::atomic<unsigned> most = 0;
  if (most == 0) most = std::min(usable_cores(), kMaxThreads);
  return std::min<std::size_t>(bytes / kBytesPerThread, most);
}

void parallel_for(std::size_t count, std::size_t bytes,
                  const std::function<void(std::size_t)>& task) {
  if (count == 1) {
    const StandardFloatMode float_mode;
    return task(0);
  }
  const auto job = std::make_shared<Job>(count, task);
  if (const std::size_t threads = std::min(count, parallel_width(bytes)); threads > 1) {
    of_this_process<Helpers>().invite(job, threads - 1);
  }
  job->work();
  job->wait();
}

}  // namespace embank
