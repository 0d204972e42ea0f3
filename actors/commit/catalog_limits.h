#pragma once

#include "actors/commit/sequencer.h"

namespace embank {

// Returns the error for a change that would add too many tables, shards or dense parameters. Only
// new changes are checked, so a store still opens after its limits were lowered.
std::optional<Error> exceeded_limit(const Proposal& proposal, const Catalog& catalog,
                                    const StoreSettings& settings);

}  // namespace embank
