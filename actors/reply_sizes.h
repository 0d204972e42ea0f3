#pragma once

#include <atomic>
#include <cstdint>

namespace embank {

// How large a store's replies can be, in bytes, so that they are reckoned with before they are
// made. Any thread may read them.
struct ReplySizes {
  // For each table or dense parameter, and for each shard, in a description.
  static constexpr std::uint64_t kForName = 2048;
  static constexpr std::uint64_t kForShard = 128;

  // These two never shrink.
  std::atomic<std::uint64_t> widest_row = 0;  // With its slots.
  std::atomic<std::uint64_t> widest_pulled_row = 0;
  std::atomic<std::uint64_t> dense = 0;
  std::atomic<std::uint64_t> description = 0;
};

}  // namespace embank
