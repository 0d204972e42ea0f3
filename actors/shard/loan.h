#pragma once

#include <mutex>

#include "actors/shard/memory_budget.h"
#include "core/cluster/cluster_map.h"

namespace embank {

// The rows of a draft's shard, while the shards of the table that it is merged into may use them.
// Whoever uses the rows or these members holds the mutex, and that includes the draft's own shard.
struct Loan {
  // Room on the host for the rows that one of several borrowers is to take.
  struct Share {
    PartitionRange partitions;
    std::shared_ptr<RowStore> rows;
    std::shared_ptr<MemoryCharge> charge;
  };

  std::mutex mutex;
  std::shared_ptr<RowStore> rows;        // Null until they are lent, and once they are called back.
  std::shared_ptr<MemoryCharge> charge;  // What the node's budget counts for them.
  Generation generation = 0;             // No row has a later one.
  std::vector<Share> shares;
  bool is_taken = false;  // The merge has begun: the rows are the draft's no more.
};

}  // namespace embank
