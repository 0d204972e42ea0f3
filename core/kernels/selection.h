#pragma once

#include <cstdint>
#include <span>

#include "embank/data.h"

namespace embank {

enum class Writes : std::uint8_t { cached, past_cache };

// Chooses by the total size of a call's results. Large ones would not stay in the cache anyway.
inline Writes writes_for(std::uint64_t bytes) {
  constexpr std::uint64_t kCacheable = std::uint64_t{16} << 20;
  return bytes > kCacheable ? Writes::past_cache : Writes::cached;
}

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

template <class Visit>
void for_each_slice(Selection batch, std::size_t most, Visit visit) {
  for (std::size_t first = 0; first < batch.size(); first += most) {
    visit(batch.slice(first, std::min(most, batch.size() - first)));
  }
}

}  // namespace embank
