#pragma once

#include <cstdint>

#include "base/host_device.h"

namespace embank {

// Where a row lives in its shard.
using RowIndex = std::uint32_t;
inline constexpr RowIndex kNoRowIndex = 0xffffffff;

// When a row last changed, counted in checkpoints.
using Generation = std::uint32_t;

struct Generations {
  Generation after = 0;
  Generation newest = 0xffffffff;

  EMBANK_HOST_DEVICE bool include(Generation generation) const {
    return after < generation && generation <= newest;
  }
};

}  // namespace embank
