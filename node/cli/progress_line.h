#pragma once

#include <chrono>
#include <mutex>
#include <string>

namespace embank {

// Shows long work on standard error: one line that is redrawn on a terminal, and otherwise a line
// now and then. Short work shows nothing. Safe for many threads.
class ProgressLine {
 public:
  explicit ProgressLine(std::string verb) : verb_(std::move(verb)) {}
  ~ProgressLine() { clear(); }

  // In bytes. `total` is 0 if it is not known.
  void show(std::uint64_t done, std::uint64_t total);
  void clear();

 private:
  std::string verb_;
  std::mutex mutex_;
  std::chrono::steady_clock::time_point next_ =
      std::chrono::steady_clock::now() + std::chrono::seconds(1);
  bool drawn_ = false;
};

}  // namespace embank
