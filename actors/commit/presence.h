#pragma once

#include <algorithm>

#include "actors/call.h"

namespace embank {

// Whether the client that made some calls is still there. It is while one of the connections that
// brought them is open. A call that came on a connection that a node shares among its clients has
// none here, so its client counts as there until that call's deadline.
class Presence {
 public:
  void note(const CallState& call) {
    const std::weak_ptr<const ClientLink>& from = call.connection;
    const auto is_same = [&](const std::weak_ptr<const ClientLink>& other) {
      return !from.owner_before(other) && !other.owner_before(from);
    };
    if (is_same({})) {
      if (call.deadline != Clock::time_point::max()) until_ = std::max(until_, call.deadline);
    } else if (std::ranges::none_of(connections_, is_same)) {
      std::erase_if(connections_, [](const auto& each) { return each.expired(); });
      connections_.push_back(from);
    }
  }

  bool is_there(Clock::time_point now) const {
    return now < until_ ||
           !std::ranges::all_of(connections_, [](const auto& each) { return each.expired(); });
  }

  // For a client that is there: how long its host has been silent. If that only grows, the host has
  // vanished, and its connections will soon be closed.
  std::chrono::milliseconds silence(Clock::time_point now) const {
    std::optional<std::chrono::milliseconds> least;
    for (const auto& each : connections_) {
      if (const auto link = each.lock())
        least = std::min(least.value_or(std::chrono::milliseconds::max()), link->silence.load());
    }
    return least && now >= until_ ? *least : std::chrono::milliseconds(0);
  }

 private:
  std::vector<std::weak_ptr<const ClientLink>> connections_;
  Clock::time_point until_ = Clock::time_point::min();
};

}  // namespace embank
