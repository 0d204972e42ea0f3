// Performs each type of request as calls of the schema, split if one message is too small.
#pragma once

#include "client/transport/connection.h"

namespace embank {

using Exchange = Connection::Exchange;

Welcome perform(Exchange& exchange, const Hello& request, const CallContext& context);
Description perform(Exchange& exchange, const Describe& request, const CallContext& context);
ReadReply perform(Exchange& exchange, const Read& request, const CallContext& context);
ScanReply perform(Exchange& exchange, const Scan& request, const CallContext& context);
DenseReply perform(Exchange& exchange, const ReadDense& request, const CallContext& context);
ChangeReply perform(Exchange& exchange, const Change& request, const CallContext& context);
ChangeReply perform(Exchange& exchange, const Resolve& request, const CallContext& context);
JobReply perform(Exchange& exchange, const JobRequest& request, const CallContext& context);
CheckpointList perform(Exchange& exchange, const ListCheckpoints& request,
                       const CallContext& context);
CheckpointBytes perform(Exchange& exchange, const ReadCheckpoint& request,
                        const CallContext& context);

}  // namespace embank
