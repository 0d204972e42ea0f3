#pragma once

#include <chrono>
#include <utility>

#include "base/text.h"

namespace embank {

// Limits one kind of log line to one in ten seconds, so that a stranger who can cause it cannot
// fill the log. For one thread.
class RareWarning {
 public:
  // The text to log, with the number of lines left out before it, or nothing if it is too soon.
  std::optional<std::string> pass(std::string text) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_) {
      ++held_back_;
      return std::nullopt;
    }
    next_ = now + std::chrono::seconds(10);
    if (held_back_ == 0) return text;
    return concat(text, " (and ", std::exchange(held_back_, 0), " more such, not logged)");
  }

 private:
  std::chrono::steady_clock::time_point next_;
  std::uint64_t held_back_ = 0;
};

}  // namespace embank
