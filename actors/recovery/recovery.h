// Recovery: rebuilds a store from its newest checkpoint and the write-ahead log after it. These
// functions wait for the disk, and throw Error.
#pragma once

#include "actors/recovery/loader.h"
#include "storage/checkpoint/checkpoint_folder.h"

namespace embank {

// Creates the node's directories, and locks other stores out of them while the result lives.
std::vector<std::shared_ptr<void>> lock_directories(const NodeContext& context);

// Recovers the store and, if it is empty, loads the checkpoint that the setting `restore` names.
StoreState open_store(const NodeContext& context, Progress& progress);

enum class Occasion : std::uint8_t { start, reload };

// Loads the newest checkpoint, replays the log, and opens a new segment of it. The lead also opens
// an epoch. Throws rather than lose an acknowledged change, except at a start with `accept_loss`.
StoreState recover(const NodeContext& context, const Layouts& layouts, Progress& progress,
                   Occasion occasion);

// Records in the folder of checkpoints that recover() must begin at this checkpoint, or at the
// empty store if `manifest` is null. If it throws, nothing has changed.
void record_restore(const NodeContext& context, const Manifest* manifest,
                    const History& running = {});

}  // namespace embank
