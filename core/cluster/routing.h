#pragma once

#include <vector>

#include "core/kernels/distinct.h"
#include "core/kernels/hash.h"
#include "core/kernels/selection.h"
#include "embank/spec.h"

namespace embank {

// Row numbers within a batch are 32 bits wide.
inline constexpr std::size_t kMaxBatchIds = 0x7fffffff;

// One shard's ids of a batch, in the batch's order.
struct RoutedIds {
  Array<const Id> ids;
  Array<const std::uint32_t> positions;  // Empty if these ids are the whole batch.

  Selection selection() const { return {ids, positions.empty() ? nullptr : positions.data()}; }
};

// The table has 2^bits partitions: fewer than usual if a small limit is to be split among them.
// This is part of the format.
std::uint32_t partition_bits(const TableSpec& spec);

std::vector<RoutedIds> route(const Array<const Id>& ids, std::uint32_t shards,
                             std::uint32_t bits = kPartitionBits);

// Routes ids to the `count` shards from `first` on. One more entry has the ids of all other shards.
std::vector<RoutedIds> route_some(const Array<const Id>& ids, std::uint32_t shards,
                                  std::uint32_t first, std::uint32_t count, std::uint32_t bits);

// Gives each shard a stretch of a matrix to itself, which is faster to read and write than rows
// that alternate between cores. `shards` counts those of all nodes.
Distinct order_by_shard(Distinct distinct, std::uint32_t shards, std::uint32_t bits);

}  // namespace embank
