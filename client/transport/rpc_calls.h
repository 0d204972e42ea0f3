// Performs each type of request as calls of the schema, split if one message is too small.
#pragma once

#include "client/transport/connection.h"

namespace embank {

Welcome perform(Connection::Exchange& exchange, const Hello& request, const CallContext& context);
Description perform(Connection::Exchange& exchange, const Describe& request,
                    const CallContext& context);
ReadReply perform(Connection::Exchange& exchange, const Read& request, const CallContext& context);
ScanReply perform(Connection::Exchange& exchange, const Scan& request, const CallContext& context);
DenseReply perform(Connection::Exchange& exchange, const ReadDense& request,
                   const CallContext& context);
ChangeReply perform(Connection::Exchange& exchange, const Change& request,
                    const CallContext& context);
ChangeReply perform(Connection::Exchange& exchange, const Resolve& request,
                    const CallContext& context);
JobReply perform(Connection::Exchange& exchange, const JobRequest& request,
                 const CallContext& context);
CheckpointList perform(Connection::Exchange& exchange, const ListCheckpoints& request,
                       const CallContext& context);
CheckpointBytes perform(Connection::Exchange& exchange, const ReadCheckpoint& request,
                        const CallContext& context);

}  // namespace embank
