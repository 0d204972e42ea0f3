#pragma once

#include "node/rpc/backend.h"
#include "node/rpc/client_link.h"
#include "node/rpc/relay.h"
#include "schemas/wire.h"

namespace embank {

// They must outlive all calls.
struct NodeParts {
  Backend& backend;
  const StoreSettings& settings;
  Relay* relay = nullptr;  // In a cluster.
};

// The schema's Store for one connection. Calls may outlive the link.
schema::Store::Client make_rpc_service(NodeParts node, std::weak_ptr<ClientLink> link);

}  // namespace embank
