// What CUB does for gpu/kernels/device_wide.h.
#include "gpu/kernels/device_wide.h"

#include <algorithm>
#include <numeric>

#include "gpu/runtime.h"
#include "tests/gpu/emulation/emulation.h"

namespace embank::gpu {

void sort_pairs(cudaStream_t stream, Pairs in, Pairs out, std::size_t count, int bits,
                const Allocate&) {
  if (in.keys == out.keys || in.values == out.values) emulation::fail("CUB cannot sort in place");
  check(emulation::enqueue(stream, [=] {
    const std::uint64_t mask = (std::uint64_t{1} << bits) - 1;
    std::vector<std::size_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](std::size_t one, std::size_t other) {
      return (in.keys[one] & mask) < (in.keys[other] & mask);
    });
    for (std::size_t i = 0; i < count; ++i) {
      out.keys[i] = in.keys[order[i]];
      out.values[i] = in.values[order[i]];
    }
  }));
}

void running_sums(cudaStream_t stream, const std::uint32_t* in, std::uint32_t* out,
                  std::size_t count, const Allocate&) {
  check(emulation::enqueue(stream, [=] { std::inclusive_scan(in, in + count, out); }));
}

}  // namespace embank::gpu
