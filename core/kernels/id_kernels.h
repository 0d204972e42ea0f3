// The CPU's loops over ids: which shard owns them, and where they lie in an index.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "core/model/row_index.h"
#include "embank/data.h"

namespace embank {

// out[i] = shard_of(ids[i], shards, partition_bits)
void find_shards(std::span<const Id> ids, std::uint32_t shards, std::uint32_t partition_bits,
                 std::uint32_t* out);

// find_positions writes each i for which values[i] is `wanted`, in order, and returns their count.
// It may overwrite this many further elements of `out`.
inline constexpr std::size_t kPositionsSlack = 16;
std::size_t find_positions(std::span<const std::uint32_t> values, std::uint32_t wanted,
                           std::uint32_t* out);

// One cache line of an index.
struct alignas(64) IdBucket {
  static constexpr unsigned kEntries = 5;

  // The entries in use come first. Each of the others holds a stale id or 0, and the mark 0.
  std::array<Id, kEntries> ids;
  // Each entry's row index, inverted, so that a zeroed entry reads as kNoRowIndex.
  std::array<std::uint32_t, kEntries> marks;
  std::uint32_t count : 3;
  std::uint32_t passed : 29;  // Entries that found this bucket full and lie further on.
};
static_assert(sizeof(IdBucket) == 64);

// Looks each ids[i] up in *buckets[i], giving kNoRowIndex on a miss. The cache misses overlap.
void probe_buckets(const IdBucket* const* buckets, std::span<const Id> ids, RowIndex* row_indices);

}  // namespace embank
