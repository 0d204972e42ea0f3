#pragma once

#include "node/serving/served_version.h"
#include "storage/checkpoint/checkpoint_chain.h"

namespace embank {

struct NodeContext;

// Prepares the next version beside the served one, which stays as it is whatever happens. The
// reader's links start with a full checkpoint, or with an increment of `served`. That may be null,
// and must have no overlays. Throws Error.
std::shared_ptr<ServedVersion> load_version(const NodeContext& context, const ServedVersion* served,
                                            ChainReader& reader, FairMutex& reads,
                                            Progress& progress);

}  // namespace embank
