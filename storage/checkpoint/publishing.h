// The last steps of writing a checkpoint.
#pragma once

#include "base/wall_time.h"
#include "storage/checkpoint/checkpoint_chain.h"

namespace embank {

// Writes the file, if there is anything to keep, and notes it in the manifest.
void add_extra(FileSystem& files, const Path& partial, Manifest& manifest, const Extra& extra);

// Adds the manifest to the synced files in `directory` + kPartial, and renames that durably.
StoredCheckpoint publish_checkpoint(FileSystem& files, const Path& directory,
                                    const Manifest& manifest);

}  // namespace embank
