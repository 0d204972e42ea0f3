#pragma once

#include "node/rpc/client_connection.h"
#include "schemas/wire.h"

namespace embank {

// The schema's Store for one connection: it decodes calls for the dispatcher, and encodes their
// replies. Calls may outlive the connection.
schema::Store::Client make_rpc_service(const std::shared_ptr<ClientConnection>& connection);

}  // namespace embank
