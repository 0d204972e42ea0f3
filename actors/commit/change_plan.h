#pragma once

#include "actors/commit/sequencer.h"

namespace embank {

// A change, checked against the catalog and split by owner.
struct ChangePlan {
  struct ShardPart {
    TableId table = 0;
    std::uint32_t shard = 0;
    PrepareTask task;
  };

  Proposal proposal;
  std::vector<ShardPart> shard_parts;
  std::optional<PrepareDenseTask> dense_part;

  std::vector<ShardName> shards() const;
  void mark_committed();
};

// For a table that does not say.
std::uint32_t default_shards(const Placement& placement, const StoreSettings& settings);

// Checks names, sizes and the vocabulary; the shards check the numbers. A change that is refused
// has no parts, and a proposal that says why.
ChangePlan plan_change(Ticket ticket, const Change& change, const Catalog& catalog,
                       const StoreSettings& settings);

// Throws invalid_argument if the parts that the commit request names cannot make up its change.
void check_tickets(const Change& commit_request, const StoreSettings& settings);

// Makes a node's own copy of the lead take that decision. `commit request` is the decision's, with
// this node's placement. Throws invalid_argument if it does not follow.
Commit follow_decision(Sequencer& lead, const Decision& decision,
                       const std::optional<Change>& commit_request, const StoreSettings& settings);

// The warning for a table whose own placement has no device.
std::string describe_fallback(const TableSpec& spec, const Placement& placement);

}  // namespace embank
