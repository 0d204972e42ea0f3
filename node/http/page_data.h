// The JSON that the status page polls. The names of tables and nodes are always values, never keys.
#pragma once

#include "node/http/node_view.h"

namespace embank {

// Nodes, tables and checkpoints. It blocks on the view.
std::string store_json(const HttpParts& node);

// This node's counters. It never blocks, so the plots go on while the store is slow.
std::string traffic_json(const Traffic& traffic, double start_time);

}  // namespace embank
