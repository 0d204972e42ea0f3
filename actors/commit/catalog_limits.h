#pragma once

#include "actors/commit/sequencer.h"

namespace embank {

// The reason to refuse a change that would add too many tables, shards or dense parameters. What a
// checkpoint or the log holds is never judged by this.
std::optional<Error> exceeded_limit(const Proposal& proposal, const Catalog& catalog,
                                    const StoreSettings& settings);

}  // namespace embank
