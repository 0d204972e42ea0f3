#pragma once

#include <mutex>

namespace embank {

// A thread that unlocks it and locks it again comes after the one that was waiting. So work that is
// done in slices holds up a read for one slice at most.
class FairMutex {
 public:
  void lock() {
    const std::lock_guard next(turnstile_);
    mutex_.lock();
  }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex turnstile_;
  std::mutex mutex_;
};

}  // namespace embank
