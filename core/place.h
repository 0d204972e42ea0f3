#pragma once

#include <cstdint>

namespace embank {

// Where a row lives in its shard.
using Place = std::uint32_t;
inline constexpr Place kNoPlace = 0xffffffff;

}  // namespace embank
