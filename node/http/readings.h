// What the metrics and the status page both work out.
#pragma once

#include "core/model/requests.h"
#include "node/dispatch/traffic.h"

namespace embank {

// Read once, so that what is derived from them agrees while the node goes on counting.
template <const auto& Bounds>
auto counts_of(const Histogram<Bounds>& histogram) {
  std::array<std::uint64_t, Bounds.size() + 1> counts{};
  std::ranges::transform(histogram.counts, counts.begin(), &Tally<>::get);
  return counts;
}

inline bool has_limit(const MemoryStatus& memory) {
  return memory.limit != 0 && memory.limit != ~std::uint64_t{0};
}

}  // namespace embank
