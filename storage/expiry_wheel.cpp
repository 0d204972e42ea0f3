#include "storage/expiry_wheel.h"

namespace embank {
namespace {

constexpr std::size_t kMostInSlot = std::size_t{1} << 16;  // So that growing one is quick.
constexpr std::size_t kPlacesAhead = 16;

}  // namespace

void ExpiryWheel::file(Place place) {
  Ledger::Entry& entry = ledger_[place];
  if (entry.is_on_wheel != 0) return;
  entry.is_on_wheel = 1;
  append(entry.step, place);
}

void ExpiryWheel::append(std::uint64_t step, Place place) {
  const bool is_newest = slots_.empty() || slots_.rbegin()->first <= step;
  auto slot = is_newest ? slots_.end() : slots_.upper_bound(step);
  const bool fits = slot != slots_.begin() && std::prev(slot)->first == step &&
                    std::prev(slot)->second.size() < kMostInSlot;
  slot = fits ? std::prev(slot) : slots_.emplace_hint(slot, step, std::vector<Place>());
  slot->second.push_back(place);
}

void ExpiryWheel::take_expired(std::uint64_t clock, std::size_t most, std::vector<Place>& leaving) {
  while (most > 0 && is_due(clock)) {
    std::vector<Place>& places = slots_.begin()->second;
    for (std::size_t i = 0; i < std::min(kPlacesAhead, places.size()); ++i) {
      ledger_.prefetch(places[places.size() - 1 - i]);
    }
    for (; most > 0 && !places.empty(); --most, places.pop_back()) {
      if (places.size() > kPlacesAhead) ledger_.prefetch(places[places.size() - 1 - kPlacesAhead]);
      Ledger::Entry& entry = ledger_[places.back()];
      if (entry.is_row() && !has_expired(entry, clock)) {
        append(entry.step, places.back());
        continue;
      }
      entry.is_on_wheel = 0;
      if (entry.is_row()) leaving.push_back(places.back());
    }
    if (places.empty()) slots_.erase(slots_.begin());
  }
}

std::size_t ExpiryWheel::count_expired(std::uint64_t clock) const {
  std::size_t count = 0;
  for (const auto& [step, places] : slots_) {
    if (!is_too_old(step, clock)) break;
    for (const Place place : places) count += has_expired(ledger_[place], clock) ? 1 : 0;
  }
  return count;
}

}  // namespace embank
