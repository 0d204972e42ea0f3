#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace embank {

// Chooses between direct I/O and the page cache for a file's large writes. Direct I/O takes almost
// no CPU, but its writer waits for the disk. So it is used only while the disk takes the bytes
// faster than the page cache would, and is tried again ever more rarely once it has not.
class DirectPace {
 public:
  // Whether this write should be direct. If so, report on it with took() or failed().
  bool allows(std::uint64_t bytes) {
    if (pause_left_ == 0) return true;
    pause_left_ -= std::min(pause_left_, bytes);
    return false;
  }

  void took(std::uint64_t bytes, std::chrono::nanoseconds time) {
    // About what the page cache costs, with writing its pages out and dropping them.
    constexpr std::uint64_t kBytesPerNanosecond = 3;
    constexpr std::chrono::milliseconds kMostLate{5};
    const std::chrono::nanoseconds allowed(bytes / kBytesPerNanosecond);
    late_ = std::max(late_ + time - allowed, std::chrono::nanoseconds());
    if (late_ > kMostLate) return failed();
    if (late_.count() == 0) pause_ = std::max(pause_ - std::min(pause_, bytes), kLeastPause);
  }

  void failed() {
    late_ = {};
    pause_left_ = pause_;
    pause_ = std::min(2 * pause_, kMostPause);
  }

 private:
  static constexpr std::uint64_t kLeastPause = std::uint64_t{64} << 20;
  static constexpr std::uint64_t kMostPause = std::uint64_t{1} << 30;

  std::chrono::nanoseconds late_{};    // How far recent writes are behind the page cache.
  std::uint64_t pause_ = kLeastPause;  // In bytes written.
  std::uint64_t pause_left_ = 0;
};

}  // namespace embank
