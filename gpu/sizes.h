#pragma once

#include <cstddef>
#include <cstdint>

namespace embank::gpu {

// The sizes at which work and memory are cut into pieces. No result depends on them. Tests shrink
// them, so that small tables cross every boundary.
struct Sizes {
  // Of one copy between the host, or another GPU, and this one. It must hold the widest record.
  std::size_t trip_bytes = std::size_t{4} << 20;
  // The most ids that one kernel looks up.
  std::size_t piece_ids = std::size_t{1} << 20;
  // The most that a block of records takes.
  std::size_t block_bytes = std::size_t{32} << 20;
  // A full segment of the index has 2^this buckets: 2 MiB.
  std::uint32_t segment_bits = 14;
};

}  // namespace embank::gpu
