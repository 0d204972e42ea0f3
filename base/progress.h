#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace embank {

// How far long work has come, in bytes. Safe for many threads.
struct Progress {
  std::atomic<std::uint64_t> done = 0;
  std::atomic<std::uint64_t> total = 0;  // 0 if it is not known.
  std::function<void()> on_advance;      // It may throw, to cancel the work.

  void advance(std::uint64_t bytes) {
    done += bytes;
    if (on_advance) on_advance();
  }
};

}  // namespace embank
