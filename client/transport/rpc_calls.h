// Performs each type of request as calls of the schema, split if one message is too small.
#pragma once

#include "client/transport/connection.h"

namespace embank {

using Exchange = Connection::Exchange;

// Whether it is a read or a change that one message holds, in each direction.
bool takes_one_message(AnyRequest request);
// Sends such a request. perform_any then only takes its answer.
void post_any(Exchange& exchange, AnyRequest request, const CallContext& context);

AnyReply perform_any(Exchange& exchange, AnyRequest request, const CallContext& context);

}  // namespace embank
