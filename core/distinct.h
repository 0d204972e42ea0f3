#pragma once

#include <span>

#include "embank/data.h"

namespace embank {

// The distinct ids of some batches, in order of first appearance.
struct Distinct {
  Array<const Id> ids;
  // For each id of the batches, laid end to end: its number in `ids`.
  Array<const std::uint32_t> numbers;

  bool had_duplicates() const { return ids.size() < numbers.size(); }
};

// Orders the distinct ids by their shard first. Each shard then has a stretch of a matrix to
// itself, which is faster to read and write than rows that alternate between cores.
struct ByShard {
  std::uint32_t shards = 1;  // On all nodes together.
  std::uint32_t partition_bits = 0;
};

// Throws Error if there are more than kMaxBatchIds ids.
Distinct find_distinct(std::span<const std::span<const Id>> batches, ByShard order = {});

// From a sample, whether at most an eighth of the ids repeat others. It errs towards false.
bool seem_distinct(std::span<const Id> ids);

}  // namespace embank
