// Which connection is closed when a new one finds no room.
#pragma once

#include <chrono>
#include <span>
#include <string_view>

namespace embank {

struct Occupant {
  std::string_view peer;  // Its IP address.
  bool is_being_answered = false;
  std::chrono::steady_clock::time_point since;  // When it began what it is doing.
};

struct Eviction {
  std::size_t occupant = 0;
  std::chrono::steady_clock::time_point not_before;
};

// There must be at least one.
Eviction choose_eviction(std::span<const Occupant> occupants);

}  // namespace embank
