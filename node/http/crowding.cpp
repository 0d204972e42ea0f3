#include "node/http/crowding.h"

#include <algorithm>
#include <map>
#include <optional>

namespace embank {
namespace {

// A connection is safe for this long, or a flood would close each one before it could be served.
constexpr std::chrono::milliseconds kTimeToAsk{50};
constexpr std::chrono::milliseconds kTimeToBeAnswered{500};

}  // namespace

Eviction choose_eviction(std::span<const Occupant> occupants) {
  // Connections that are being answered are spared, unless they are more than half of all.
  const bool spares_answers =
      2 * std::ranges::count_if(occupants, &Occupant::is_being_answered) <= std::ssize(occupants);
  const auto is_spared = [&](const Occupant& occupant) {
    return spares_answers && occupant.is_being_answered;
  };

  // A host that floods the port pushes out its own connections.
  std::map<std::string_view, std::size_t> held;
  std::size_t most = 0;
  for (const Occupant& occupant : occupants) {
    if (!is_spared(occupant)) most = std::max(most, ++held[occupant.peer]);
  }

  std::optional<Eviction> first;
  for (std::size_t i = 0; i < occupants.size(); ++i) {
    const Occupant& occupant = occupants[i];
    if (is_spared(occupant) || held[occupant.peer] < most) continue;
    const auto due = occupant.since + (occupant.is_being_answered ? kTimeToBeAnswered : kTimeToAsk);
    if (!first || due < first->not_before) first = {i, due};
  }
  return first.value();
}

}  // namespace embank
