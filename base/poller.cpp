#include "base/poller.h"

#include <algorithm>
#include <atomic>

#include "base/cpu.h"

namespace embank {

bool Poller::takes_turn() {
  // Not a guarded static: a fork while another thread held the guard would hang the child.
  static constinit std::atomic<unsigned> cores = 0;
  if (cores == 0) cores = usable_cores();
  if (cores == 1) return false;
  if (turns_out_ > 0) {
    --turns_out_;
    return false;
  }
  // Longer than a small call's round trip on a slow core, or polling would fail there.
  constexpr std::chrono::microseconds kPatience{300};
  until_ = std::chrono::steady_clock::now() + kPatience;
  return true;
}

bool Poller::goes_on() {
  if (std::chrono::steady_clock::now() <= until_) return true;
  constexpr unsigned kMostTurnsOut = 63;
  turns_out_ = penalty_;
  penalty_ = std::min(2 * penalty_ + 1, kMostTurnsOut);
  return false;
}

}  // namespace embank
