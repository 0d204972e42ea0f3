#pragma once

#include <vector>

#include "storage/retention/retention_index.h"

namespace embank {

// A timing wheel that finds a shard's expired rows. Each row index is listed once, under the row's
// last step or an earlier one. It moves only when that step falls due, so an update costs nothing.
class ExpiryWheel {
 public:
  ExpiryWheel(RetentionIndex& entries, std::uint64_t ttl_steps)
      : entries_(entries), ttl_(ttl_steps) {}

  bool has_expired(const RetentionIndex::Entry& entry, std::uint64_t clock) const {
    return entry.is_row() && is_too_old(entry.step, clock);
  }

  void add(RowIndex row_index);
  // Lists every row anew, for rows that are older than the step that they are listed under.
  void list_again();

  // False only if no row has expired.
  bool is_due(std::uint64_t clock) const {
    return !by_step_.empty() && is_too_old(by_step_.front().first, clock);
  }

  // Looks at up to `most` rows, and appends the expired ones. The caller erases them.
  void take_expired(std::uint64_t clock, std::size_t most, std::vector<RowIndex>& victims);

  std::size_t count_expired(std::uint64_t clock) const;

 private:
  using SlotNumber = RowIndex;

  // During a change, a step can lie ahead of the clock.
  bool is_too_old(std::uint64_t step, std::uint64_t clock) const {
    return clock >= ttl_ && step <= clock - ttl_;
  }
  void append(std::uint64_t step, RowIndex row_index);
  void append_all(std::span<const Id> steps, const RowIndex* row_indices);
  void close_oldest_slot();

  RetentionIndex& entries_;
  std::uint64_t ttl_;
  std::vector<std::vector<RowIndex>> slots_;  // Each has rows of one step, or is free.
  std::vector<SlotNumber> free_slots_;
  std::vector<std::pair<std::uint64_t, SlotNumber>> by_step_;  // A heap, with the oldest first.
  IdIndex open_slots_;                                         // From a step to its slot with room.
};

}  // namespace embank
