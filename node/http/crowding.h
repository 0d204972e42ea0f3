// Chooses the HTTP connection to close when a new one arrives and all are in use.
#pragma once

#include <chrono>
#include <span>
#include <string_view>

namespace embank {

struct Occupant {
  std::string_view peer;  // Its IP address.
  bool is_being_answered = false;
  std::chrono::steady_clock::time_point since;  // When its current request or response began.
};

struct Eviction {
  std::size_t occupant = 0;
  std::chrono::steady_clock::time_point not_before;
};

// There must be at least one occupant.
Eviction choose_eviction(std::span<const Occupant> occupants);

}  // namespace embank
