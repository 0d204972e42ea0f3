#pragma once

#include <span>

#include "embank/data.h"

namespace embank {

// The distinct ids of some batches.
struct Distinct {
  Array<const Id> ids;
  // For each id of the batches, laid end to end: its number in `ids`.
  Array<const std::uint32_t> numbers;

  bool had_duplicates() const { return ids.size() < numbers.size(); }
};

// In order of first appearance. Throws Error if there are more than kMaxBatchIds ids.
Distinct find_distinct(std::span<const std::span<const Id>> batches);

// Estimates from a sample whether at most an eighth of the ids are repeats. It errs towards false.
bool seem_distinct(std::span<const Id> ids);

}  // namespace embank
