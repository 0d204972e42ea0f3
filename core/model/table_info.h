// What a store knows of a table, apart from its rows.
#pragma once

#include <optional>

#include "core/cluster/routing.h"
#include "core/model/device.h"
#include "core/model/marks.h"

namespace embank {

// Never reused within a store. 0 stands for whichever table has the name. A table gets a new id
// when it is altered or renamed, so that nothing that was meant for its old spec reaches it.
using TableId = std::uint64_t;

struct TableRef {
  std::string name;
  TableId id = 0;
  std::optional<std::uint32_t> partition_bits;  // For routing in a cluster. It is never sent.
};

// The ids that came and went in a shard since it was loaded. Only tables with retention count them.
struct Turnover {
  std::uint64_t admissions = 0;
  std::uint64_t evictions = 0;
  std::uint64_t expirations = 0;
};

struct ShardUsage {
  std::uint64_t rows = 0;
  std::uint64_t bytes = 0;
  Device device = kCpu;
  std::uint64_t pending = 0;
  Turnover turnover;
};

struct TableInfo {
  TableId id = 0;
  TableSpec spec;
  std::uint64_t steps = 0;
  std::vector<ShardUsage> shards;  // Only if usage was asked for.
  TableId origin = 0;              // Its first id, which stays through alters and renames.
  // The next two are known only within the node's process.
  std::vector<Device> devices;  // One for each shard.
  // Rows age by this count of steps. With retention it never goes back, and else it is `steps`.
  std::uint64_t clock = 0;
  Mark mark = 0;
  std::string provenance;  // What a client has said of where its rows came from.

  TableRef ref() const { return {spec.name, id, partition_bits(spec)}; }
};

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

}  // namespace embank
