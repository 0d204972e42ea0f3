// Performs each type of request as calls of the schema, split if one message is too small.
#pragma once

#include "client/transport/connection.h"

namespace embank {

using Exchange = Connection::Exchange;

AnyReply perform_any(Exchange& exchange, AnyRequest request, const CallContext& context);

}  // namespace embank
