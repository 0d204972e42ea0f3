#pragma once

#include "client/transport/transport.h"
#include "storage/checkpoint/checkpoint_chain.h"

namespace embank {

// Answers a client's reads from a checkpoint, as a node would, and refuses its changes.
std::shared_ptr<Transport> make_checkpoint_transport(std::shared_ptr<const CheckpointChain> chain);

}  // namespace embank
