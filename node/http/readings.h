// What the metrics and the status page both work out.
#pragma once

#include "core/requests.h"
#include "node/traffic.h"

namespace embank {

// Read once, so that what is derived from them agrees while the node goes on counting.
template <const auto& Bounds>
auto counts_of(const Histogram<Bounds>& histogram) {
  std::array<std::uint64_t, Bounds.size() + 1> counts{};
  std::ranges::transform(histogram.counts, counts.begin(), &Tally<>::get);
  return counts;
}

inline ShardUsage total_usage(const TableInfo& table) {
  ShardUsage total;
  for (const ShardUsage& shard : table.shards) {
    total.rows += shard.rows;
    total.bytes += shard.bytes;
    total.pending += shard.pending;
    total.turnover.admissions += shard.turnover.admissions;
    total.turnover.evictions += shard.turnover.evictions;
    total.turnover.expirations += shard.turnover.expirations;
  }
  return total;
}

inline bool has_limit(const MemoryStatus& memory) {
  return memory.limit != 0 && memory.limit != ~std::uint64_t{0};
}

}  // namespace embank
