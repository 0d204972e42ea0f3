// Brings a store back from its directories.
#pragma once

#include "actors/durability/loader.h"
#include "storage/checkpoint/checkpoint_folder.h"

namespace embank {

// Makes the site's directories, and keeps other stores out of them while the result lives.
std::vector<std::shared_ptr<void>> lock_directories(const NodeContext& context);

// The newest checkpoint with the log after it, or for an empty store the settings' `restore`. It
// opens a segment of the log, and unless it is a member of a cluster, an epoch. It throws rather
// than leave an acknowledged change behind, unless the settings accept that loss.
StoreState open_store(const NodeContext& context, Progress& progress);

// The same without `restore`.
enum class Occasion : std::uint8_t { start, reload };
StoreState recover(const NodeContext& context, const Layouts& layouts, Progress& progress,
                   Occasion occasion);

// Makes this checkpoint of the site's folder, or else the empty store, what recover() gives. If it
// throws, nothing has changed.
void record_restore(const NodeContext& context, const Manifest* manifest,
                    const History& running = {});

}  // namespace embank
