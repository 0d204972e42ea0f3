#pragma once

#include "actors/lead.h"

namespace embank {

// A table, or kDenseTable, and one of its shards.
using ShardName = std::pair<TableId, std::uint32_t>;

// A change, checked against the catalog and split by owner.
struct ChangePlan {
  struct ShardPart {
    TableId table = 0;
    std::uint32_t shard = 0;
    StageTask task;
  };

  Proposal proposal;
  std::vector<ShardPart> shard_parts;
  std::optional<StageDenseTask> dense_part;

  std::vector<ShardName> shards() const;
};

// For a table that does not say.
std::uint32_t default_shards(const Placement& placement, const StoreSettings& settings);

// Checks names, sizes and the vocabulary; the shards check the numbers. A change that is refused
// has no parts, and a proposal that says why.
ChangePlan plan_change(Ticket ticket, const Change& change, const Catalog& catalog,
                       const StoreSettings& settings);

}  // namespace embank
