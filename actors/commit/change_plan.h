#pragma once

#include "actors/commit/sequencer.h"
#include "actors/shard/rewrite.h"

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

// The proposal for a change that the lead sends, or that the log holds. It is empty for a push,
// which has no commit request there. `place` gives a new table its devices on this node, and may
// change its layout. Throws invalid_argument if the request does not fit the catalog.
Proposal proposal_of(const std::optional<Change>& commit_request, const Catalog& catalog,
                     const StoreSettings& settings,
                     const std::function<Placement(TableSpec&)>& place);

// What this node's shards must prepare before the proposal can be committed. Mostly nothing.
std::vector<Rewrite> rewrites_of(const Proposal& proposal, const Catalog& catalog);

}  // namespace embank
