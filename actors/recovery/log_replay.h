#pragma once

#include "actors/recovery/loader.h"
#include "storage/checkpoint/checkpoint_folder.h"

namespace embank {

struct Replayed {
  std::uint64_t first_segment = 0;
  // Whether that was cut from the ones before it, for the origin, which then has their changes.
  bool began_with_cut = false;
  SegmentStart next;  // Its number, and what it follows.
};

// Replays the log after the origin into the loader's state. Each segment must take up exactly where
// the last one ended. If `may_lose`, a damaged log is cut back to what is whole, and the result is
// then nothing: the loader may hold half a change, so the caller must begin again.
std::optional<Replayed> replay_log(const NodeContext& context,
                                   const CheckpointFolder::Origin& origin, Loader& loader,
                                   Progress& progress, bool may_lose);

// Throws if the log is another node's, or holds changes of another store than that. Going on would
// take this node for one that has lost its log, and in the end delete the other's.
void check_log_is_own(const NodeContext& context, std::optional<std::uint64_t> store);

// The store that the log is of, if it says.
StoreIdentity identity_in_log(const NodeContext& context);

}  // namespace embank
