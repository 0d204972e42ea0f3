#include "storage/retention/expiry_wheel.h"

namespace embank {
namespace {

constexpr std::size_t kMostInSlot = std::size_t{1} << 16;  // So that growing one is quick.

}  // namespace

void ExpiryWheel::file(Place place) {
  Ledger::Entry& entry = ledger_[place];
  if (entry.is_on_wheel != 0) return;
  entry.is_on_wheel = 1;
  append(entry.step, place);
}

void ExpiryWheel::append(std::uint64_t step, Place place) {
  const auto key = static_cast<Id>(step);
  open_slots_.reserve(open_slots_.size() + 1);
  SlotNumber slot = open_slots_.find(key);
  if (slot == kNoPlace || slots_[slot].size() >= kMostInSlot) {
    if (free_slots_.empty()) {
      free_slots_.push_back(static_cast<SlotNumber>(slots_.size()));
      slots_.emplace_back();
    }
    slot = free_slots_.back();
    free_slots_.pop_back();
    by_step_.emplace_back(step, slot);
    std::ranges::push_heap(by_step_, std::greater());
    open_slots_.erase(key);
    open_slots_.insert(key, slot);
  }
  slots_[slot].push_back(place);
}

// The first passes only bring into the cache what append() will need.
void ExpiryWheel::append_all(std::span<const Id> steps, const Place* places) {
  std::array<SlotNumber, IdIndex::kMaxBatch> numbers;
  open_slots_.find(steps, numbers.data());
  const auto found = std::span(numbers).first(steps.size());
  for (const SlotNumber slot : found) {
    if (slot != kNoPlace) __builtin_prefetch(&slots_[slot]);
  }
  for (const SlotNumber slot : found) {
    if (slot != kNoPlace) __builtin_prefetch(slots_[slot].data() + slots_[slot].size());
  }
  for (std::size_t i = 0; i < steps.size(); ++i)
    append(static_cast<std::uint64_t>(steps[i]), places[i]);
}

void ExpiryWheel::close_oldest_slot() {
  constexpr std::size_t kMostKept = 1024;
  std::ranges::pop_heap(by_step_, std::greater());
  const auto [step, slot] = by_step_.back();
  by_step_.pop_back();
  open_slots_.erase(static_cast<Id>(step));
  if (slots_[slot].capacity() > kMostKept) slots_[slot].shrink_to_fit();
  free_slots_.push_back(slot);
}

void ExpiryWheel::take_expired(std::uint64_t clock, std::size_t most, std::vector<Place>& leaving) {
  constexpr std::size_t kAtOnce = 128;
  while (most > 0 && is_due(clock)) {
    std::vector<Place>& slot = slots_[by_step_.front().second];
    const auto some = std::span(slot).last(std::min({most, slot.size(), kAtOnce}));
    for (const Place place : some) ledger_.prefetch(place);
    std::array<Id, kAtOnce> steps;
    std::array<Place, kAtOnce> places;
    std::size_t staying = 0;
    for (const Place place : some) {
      Ledger::Entry& entry = ledger_[place];
      if (entry.is_row() && !has_expired(entry, clock)) {
        steps[staying] = static_cast<Id>(entry.step);
        places[staying++] = place;
        continue;
      }
      entry.is_on_wheel = 0;
      if (entry.is_row()) leaving.push_back(place);
    }
    most -= some.size();
    slot.resize(slot.size() - some.size());
    if (slot.empty()) close_oldest_slot();
    append_all({steps.data(), staying}, places.data());
  }
}

std::size_t ExpiryWheel::count_expired(std::uint64_t clock) const {
  if (!is_due(clock)) return 0;
  std::size_t count = 0;
  for (const auto& [step, slot] : by_step_) {
    if (!is_too_old(step, clock)) continue;
    for (const Place place : slots_[slot]) count += has_expired(ledger_[place], clock) ? 1 : 0;
  }
  return count;
}

}  // namespace embank
