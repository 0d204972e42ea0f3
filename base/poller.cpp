#include "base/poller.h"

#include <sched.h>

#include <algorithm>
#include <atomic>

#include "base/limits.h"

namespace embank {

bool Poller::begin_spin() {
  // Not a guarded static: a fork while another thread held the guard would hang the child.
  static constinit std::atomic<unsigned> cores = 0;
  if (cores == 0) cores = usable_cores();
  if (cores == 1) return false;
  if (skips_left_ > 0) {
    --skips_left_;
    return false;
  }
  began_ = std::chrono::steady_clock::now();
  return true;
}

bool Poller::keeps_spinning() {
  // Longer than a small call's round trip on a slow core, or polling would fail there.
  constexpr std::chrono::microseconds kPatience{300};
  // What is awaited for longer may need this very core.
  constexpr std::chrono::microseconds kBeforeYielding{10};
  const auto spun = [this] { return std::chrono::steady_clock::now() - began_; };
  if (spun() <= kBeforeYielding) return true;
  sched_yield();
  // If another thread has kept the core for that long, sleeping would have got it back sooner.
  if (spun() <= kPatience) return true;
  constexpr unsigned kMostSkips = 63;
  skips_left_ = penalty_;
  penalty_ = std::min(2 * penalty_ + 1, kMostSkips);
  return false;
}

}  // namespace embank
