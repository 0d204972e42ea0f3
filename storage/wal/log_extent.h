#pragma once

#include "storage/checkpoint/checkpoint_folder.h"
#include "storage/wal/log_segment.h"

namespace embank {

// The first segment that goes on from the origin, or the number that it would have. Throws
// corrupt_checkpoint if that may be one whose start cannot be read.
std::uint64_t first_segment_after(const CheckpointFolder::Origin& origin, const LogFolder& log,
                                  bool is_of_lead);

// How far a log reaches, as far as its records can be read. Nothing is replayed.
struct LogExtent {
  Version version = 0;               // The highest that was logged, even beyond damage.
  std::optional<Stamp> last_change;  // Its epoch means something only in a lead's log.
  std::optional<Error> damage;       // The first damage found, which may be a missing segment.
};

// Reads the segments from `first` on. A running store may be writing to them.
LogExtent extent_of(const LogFolder& log, std::uint64_t first = 0);

// Whether a segment before `end` holds a committed change, or cannot be read.
bool may_hold_changes(const LogFolder& log, std::uint64_t end);

}  // namespace embank
