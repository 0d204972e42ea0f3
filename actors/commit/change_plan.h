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
  // For a change that has its version already, which the node's memory limit must not refuse.
  void mark_committed();
};

std::uint32_t default_shards(const Placement& placement, const StoreSettings& settings);

// Checks names, sizes and the vocabulary; the shards check the numbers. A change that is refused
// has no parts, and a proposal that says why.
ChangePlan plan_change(Ticket ticket, const Change& change, const Catalog& catalog,
                       const StoreSettings& settings);

// Returns the error for a change that would add too many tables, shards or dense parameters. Only
// new changes are checked, so a store still opens after its limits were lowered.
std::optional<Error> exceeded_limit(const Proposal& proposal, const Catalog& catalog,
                                    const StoreSettings& settings);

// Throws invalid_argument if the parts that the commit request names cannot make up its change.
void check_tickets(const Change& commit_request, const StoreSettings& settings);

// Makes a sequencer take a decision that the lead made, or that the log holds. `place` gives a new
// table its devices on this node, and may change its layout. Throws invalid_argument if the
// decision does not follow from the sequencer's state.
Commit follow_decision(Sequencer& sequencer, const Decision& decision,
                       const StoreSettings& settings,
                       const std::function<Placement(TableSpec&)>& place);

}  // namespace embank
