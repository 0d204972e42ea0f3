#pragma once

#include "client/transport/transport.h"

namespace embank {

using Connector = std::function<std::shared_ptr<Transport>(const NodeAddress&)>;

// A transport to a whole store, whether that is one node or a cluster. It learns the cluster's map
// through `seed`, which leads to any of the nodes, and sends each call where it belongs.
std::shared_ptr<Transport> make_router(std::shared_ptr<Transport> seed, Connector connect);

}  // namespace embank
