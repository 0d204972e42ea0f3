#pragma once

#include "node/dispatch/backend.h"
#include "node/dispatch/relay.h"
#include "node/rpc/client_connection.h"
#include "schemas/wire.h"

namespace embank {

// They must outlive all calls.
struct NodeParts {
  Backend& backend;
  const StoreSettings& settings;
  Relay* relay = nullptr;  // In a cluster.
};

// The schema's Store for one connection. Calls may outlive the link.
schema::Store::Client make_rpc_service(NodeParts node, std::weak_ptr<ClientConnection> link);

}  // namespace embank
