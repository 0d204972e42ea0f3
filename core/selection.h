#pragma once

#include <cstdint>
#include <span>

#include "embank/data.h"

namespace embank {

// Some ids of a batch, each with its row number in the batch's matrices. This lets many shards
// read and write one matrix in place.
struct Selection {
  std::span<const Id> ids;
  const std::uint32_t* positions = nullptr;  // If null, ids[i] is row `first + i`.
  std::size_t first = 0;

  std::size_t size() const { return ids.size(); }
  std::size_t position(std::size_t i) const {
    return positions != nullptr ? positions[i] : first + i;
  }
  Selection slice(std::size_t from, std::size_t count) const {
    return {ids.subspan(from, count), positions != nullptr ? positions + from : nullptr,
            first + from};
  }
};

}  // namespace embank
