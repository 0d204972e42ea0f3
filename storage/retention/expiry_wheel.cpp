#include "storage/retention/expiry_wheel.h"

namespace embank {

constexpr std::size_t kMostInSlot = std::size_t{1} << 16;  // So that growing one is quick.

void ExpiryWheel::add(RowIndex row_index) {
  RetentionIndex::Entry& entry = entries_[row_index];
  if (entry.is_on_wheel != 0) return;
  entry.is_on_wheel = 1;
  append(entry.step, row_index);
}

void ExpiryWheel::list_again() {
  while (!by_step_.empty()) {
    slots_[by_step_.front().second].clear();
    close_oldest_slot();
  }
  for (RowIndex row_index = 0; row_index < entries_.row_index_end(); ++row_index) {
    entries_[row_index].is_on_wheel = 0;
    if (entries_[row_index].is_row()) add(row_index);
  }
}

void ExpiryWheel::append(std::uint64_t step, RowIndex row_index) {
  const auto key = static_cast<Id>(step);
  open_slots_.reserve(open_slots_.size() + 1);
  SlotNumber slot = open_slots_.find(key);
  if (slot == kNoRowIndex || slots_[slot].size() >= kMostInSlot) {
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
  slots_[slot].push_back(row_index);
}

// The first passes only bring into the cache what append() will need.
void ExpiryWheel::append_all(std::span<const Id> steps, const RowIndex* row_indices) {
  std::array<SlotNumber, IdIndex::kMaxBatch> numbers;
  open_slots_.find(steps, numbers.data());
  const auto found = std::span(numbers).first(steps.size());
  for (const SlotNumber slot : found) {
    if (slot != kNoRowIndex) __builtin_prefetch(&slots_[slot]);
  }
  for (const SlotNumber slot : found) {
    if (slot != kNoRowIndex) __builtin_prefetch(slots_[slot].data() + slots_[slot].size());
  }
  for (std::size_t i = 0; i < steps.size(); ++i)
    append(static_cast<std::uint64_t>(steps[i]), row_indices[i]);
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

void ExpiryWheel::take_expired(std::uint64_t clock, std::size_t most,
                               std::vector<RowIndex>& victims) {
  constexpr std::size_t kAtOnce = 128;
  while (most > 0 && is_due(clock)) {
    std::vector<RowIndex>& slot = slots_[by_step_.front().second];
    const auto some = std::span(slot).last(std::min({most, slot.size(), kAtOnce}));
    for (const RowIndex row_index : some) entries_.prefetch(row_index);
    std::array<Id, kAtOnce> steps;
    std::array<RowIndex, kAtOnce> row_indices;
    std::size_t staying = 0;
    for (const RowIndex row_index : some) {
      RetentionIndex::Entry& entry = entries_[row_index];
      if (entry.is_row() && !has_expired(entry, clock)) {
        steps[staying] = static_cast<Id>(entry.step);
        row_indices[staying++] = row_index;
        continue;
      }
      entry.is_on_wheel = 0;
      if (entry.is_row()) victims.push_back(row_index);
    }
    most -= some.size();
    slot.resize(slot.size() - some.size());
    if (slot.empty()) close_oldest_slot();
    append_all({steps.data(), staying}, row_indices.data());
  }
}

std::size_t ExpiryWheel::count_expired(std::uint64_t clock) const {
  if (!is_due(clock)) return 0;
  std::size_t count = 0;
  for (const auto& [step, slot] : by_step_) {
    if (!is_too_old(step, clock)) continue;
    for (const RowIndex row_index : slots_[slot])
      count += has_expired(entries_[row_index], clock) ? 1 : 0;
  }
  return count;
}

}  // namespace embank
