#pragma once

#include "actors/loader.h"
#include "storage/checkpoint_folder.h"

namespace embank {

// Replays the log after the origin into the loader's state. Each segment must take up exactly where
// the last one ended. Gives the number of the next segment, and what it follows.
SegmentStart replay_log(const Site& site, const CheckpointFolder::Origin& origin, Loader& loader,
                        Progress& progress);

// Throws if the log is another node's, or holds changes of another store than that. Going on would
// take this node for one that has lost its log, and in the end delete the other's.
void check_log_is_own(const Site& site, std::optional<std::uint64_t> store);

// The store that the log is of, if it says.
StoreIdentity identity_in_log(const Site& site);

}  // namespace embank
