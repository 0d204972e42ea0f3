#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>

namespace embank {

// Guards arrays that a caller lent, and may take back when it gives up. Safe for many threads.
class LentMemory {
 public:
  // False if the memory was taken back, and then `work` has not run.
  template <class Work>
  bool use(Work&& work) {
    const std::shared_lock lock(users_);
    if (taken_back_) return false;
    work();
    return true;
  }

  // Once this returns, nothing uses the memory.
  void take_back() {
    taken_back_ = true;
    const std::lock_guard lock(users_);
  }

  bool taken_back() const { return taken_back_; }

 private:
  std::shared_mutex users_;
  std::atomic<bool> taken_back_ = false;
};

}  // namespace embank
