#pragma once

#include "actors/node_state.h"
#include "actors/shard/shard_set.h"

namespace embank {

// Begins the calls that read: it checks each against the catalog, allocates the reply, and gives
// each shard its task. The shards write into the reply, and the last to finish answers the call.
class ShardReads {
 public:
  ShardReads(const NodeState& node, ShardSet& shards);

  // Without the configured tables, which may be thousands.
  const StoreSettings& settings_for_clients() const { return settings_for_clients_; }

  void start(const CallPtr<Describe>& call);
  void start(const CallPtr<Read>& call);
  void start(const CallPtr<Scan>& call);
  void start(const CallPtr<ReadDense>& call);

 private:
  const NodeState& node_;
  ShardSet& shards_;
  StoreSettings settings_for_clients_;
};

}  // namespace embank
