#include "core/poller.h"

#include <algorithm>
#include <atomic>

#include "core/cpu.h"

namespace embank {

bool Poller::takes_turn() {
  // Not a guarded static: a fork while another thread held the guard would hang the child.
  static constinit std::atomic<unsigned> cores = 0;
  if (cores == 0) cores = usable_cores();
  if (turns_out_ == 0) return cores > 1;
  --turns_out_;
  return false;
}

bool Poller::give_up() {
  constexpr unsigned kMostTurnsOut = 63;
  turns_out_ = penalty_;
  penalty_ = std::min(2 * penalty_ + 1, kMostTurnsOut);
  return false;
}

}  // namespace embank
