#include "core/poller.h"

#include <algorithm>

#include "core/cpu.h"

namespace embank {

bool Poller::takes_turn() {
  static const bool has_other_cores = usable_cores() > 1;
  if (turns_out_ == 0) return has_other_cores;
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
