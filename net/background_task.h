#pragma once

#include <atomic>
#include <future>

#include "base/fork.h"
#include "base/text.h"
#include "net/deadline.h"

namespace embank {

// Runs `start`, which starts a thread. Throws Error (unavailable) if the system has none to give.
template <class Start>
void start_thread(Start start) {
  try {
    start();
  } catch (const std::system_error& error) {
    throw Error(ErrorKind::unavailable, concat("cannot start a thread: ", error.what()));
  }
}

// Work that runs on a thread of its own, beside a call that waits. The destructor interrupts it
// through its deadline, and waits for its end.
template <class Result>
class BackgroundTask {
 public:
  // Runs work(its deadline). Throws unavailable if no thread can be started.
  template <class Work>
  BackgroundTask(const Deadline& deadline, Work work) {
    start_thread([&] {
      result_ = std::async(std::launch::async, std::move(work), deadline.checked_by([this] {
        if (is_stopped_) throw Stopped();
      }));
    });
  }
  BackgroundTask(const BackgroundTask&) = delete;
  BackgroundTask& operator=(const BackgroundTask&) = delete;
  ~BackgroundTask() {
    is_stopped_ = true;
    const ForkGuard::Lift lift;
    result_ = {};
  }

  bool has_ended() const {
    return result_.wait_for(Clock::duration()) == std::future_status::ready;
  }

  // Waits for the result, or throws what the work threw. Call it at most once.
  Result take(const Deadline& deadline) {
    while (result_.wait_for(Deadline::kLongestSlice) != std::future_status::ready) {
      deadline.check_interrupt();
    }
    return result_.get();
  }

 private:
  struct Stopped {};

  std::atomic<bool> is_stopped_ = false;
  std::future<Result> result_;
};

}  // namespace embank
