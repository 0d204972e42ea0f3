// Each request as calls of the schema, on one connection. What does not fit a message is split.
#pragma once

#include "client/transport/connection.h"

namespace embank {

Welcome exchange(Connection::Turn& turn, const Hello& request, const CallContext& context);
Description exchange(Connection::Turn& turn, const Describe& request, const CallContext& context);
ReadReply exchange(Connection::Turn& turn, const Read& request, const CallContext& context);
ScanReply exchange(Connection::Turn& turn, const Scan& request, const CallContext& context);
DenseReply exchange(Connection::Turn& turn, const ReadDense& request, const CallContext& context);
ChangeReply exchange(Connection::Turn& turn, const Change& request, const CallContext& context);
ChangeReply exchange(Connection::Turn& turn, const Resolve& request, const CallContext& context);
JobReply exchange(Connection::Turn& turn, const JobRequest& request, const CallContext& context);
CheckpointList exchange(Connection::Turn& turn, const ListCheckpoints& request,
                        const CallContext& context);
CheckpointBytes exchange(Connection::Turn& turn, const ReadCheckpoint& request,
                         const CallContext& context);

}  // namespace embank
