#pragma once

#include <cstdint>

#include "base/host_device.h"

namespace embank {

// A row's position in its shard. It stays the same for as long as the row is stored.
using RowIndex = std::uint32_t;
inline constexpr RowIndex kNoRowIndex = 0xffffffff;

// When a row last changed. Each checkpoint starts a new generation.
using Generation = std::uint32_t;

struct Generations {
  Generation after = 0;
  Generation newest = 0xffffffff;

  EMBANK_HOST_DEVICE bool include(Generation generation) const {
    return after < generation && generation <= newest;
  }
};

}  // namespace embank
