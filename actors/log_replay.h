#pragma once

#include "actors/loader.h"
#include "storage/checkpoint_folder.h"

namespace embank {

// Replays the log after the origin into the loader's state. Each segment must take up exactly where
// the last one ended. Gives the number of the next segment, and what it follows.
SegmentStart replay_log(const Site& site, const CheckpointFolder::Origin& origin, Loader& loader,
                        Progress& progress);

// The store that the log is of, if it says.
StoreIdentity identity_in_log(const Site& site);

}  // namespace embank
