#pragma once

#include "actors/recovery/loader.h"
#include "storage/checkpoint/checkpoint_folder.h"

namespace embank {

struct Replayed {
  std::uint64_t first_segment = 0;
  // Whether the origin's checkpoint began that segment, and so has the changes of earlier ones.
  bool began_with_cut = false;
  SegmentStart next;  // The segment to begin now. Only its position in the log is filled in.
};

// Replays the log after the origin into the loader's state. Each segment must take up exactly where
// the last one ended. If `may_lose`, a damaged log is cut back to what is whole, and the result is
// then nothing: the loader may hold half a change, so the caller must begin again.
std::optional<Replayed> replay_log(const NodeContext& context,
                                   const CheckpointFolder::Origin& origin, Loader& loader,
                                   Progress& progress, bool may_lose);

// Throws if the log is another node's, or holds changes of a store other than `store`. To go on
// would be to treat this node as one that has lost its log, and in the end to delete the other's.
void check_log_is_own(const NodeContext& context, std::optional<std::uint64_t> store);

// The store that the log belongs to. Its id is 0 if no segment tells.
StoreIdentity identity_in_log(const NodeContext& context);

}  // namespace embank
