// The rows and pending ids that change shards, because an alter gives the table other partitions.
#pragma once

#include <atomic>

#include "actors/rewrite/alter_checks.h"
#include "core/cluster/cluster_map.h"
#include "core/requests/change.h"

namespace embank {

// What one shard is to take of some moved rows.
struct Delivery {
  MovedRows moved;
  RoutedIds rows;
  RoutedIds pending;
  std::shared_ptr<RewriteCharge> charge;  // For the copy, if a shard of this node made it.
};

// What a shard gives up.
struct Departures {
  std::vector<Array<const Id>> ids;  // Those of rows, and pending ones.
  std::size_t rows = 0;
};

// Works out the moves of one alter on one node. Safe for many threads.
class RowMoves {
 public:
  RowMoves(std::shared_ptr<const AlterPlan> plan, ClusterMap cluster, NodeNumber node,
           std::shared_ptr<MemoryBudget> budget)
      : plan_(std::move(plan)),
        cluster_(std::move(cluster)),
        node_(node),
        budget_(std::move(budget)) {}

  using Deliveries = std::vector<std::vector<Delivery>>;  // For each shard of this node.

  struct Outgoing {
    Departures departures;
    Deliveries deliveries;
    std::vector<MovedRows> leaving;  // For other nodes. They have theirs if the alter is committed.
  };

  // Copies all that the shard no longer holds afterwards. Throws if the copy does not fit in the
  // node's memory, or if too much would leave the node.
  Outgoing collect(RowStore& rows, std::uint32_t shard);

  // Adds what this node holds of `moved`. Throws invalid_argument if that is not well formed.
  void route(const MovedRows& moved, Deliveries& deliveries,
             const std::shared_ptr<RewriteCharge>& charge = nullptr) const;

 private:
  void check(const MovedRows& moved) const;

  std::shared_ptr<const AlterPlan> plan_;
  ClusterMap cluster_;
  NodeNumber node_;
  std::shared_ptr<MemoryBudget> budget_;
  std::atomic<std::uint64_t> leaving_bytes_ = 0;
};

// Puts a delivery into a store of the spec `to` that has room for it. One with retention must be
// loading.
void deliver(const Delivery& delivery, const TableSpec& to, RowStore& rows);

}  // namespace embank
