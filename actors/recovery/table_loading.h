#pragma once

#include "actors/recovery/store_state.h"

namespace embank {

// Makes this node's shards of `table`, and fills them on several threads with what the chain holds
// of `stored`. The chain may have been written by any number of shards and nodes. Throws Error.
std::vector<std::shared_ptr<Shard>> load_shards(const NodeContext& context,
                                                const CheckpointChain& chain,
                                                const StoredTable& stored, const TableInfo& table,
                                                Progress& progress);

}  // namespace embank
