#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "gpu/kernels/device_wide.h"
#include "gpu/runtime.h"

namespace embank::gpu {
namespace {

// Given no memory, CUB only says how much it needs.
template <class Call>
void with_memory(const Allocate& allocate, Call call) {
  std::size_t bytes = 0;
  check(call(nullptr, bytes));
  check(call(allocate(std::max<std::size_t>(bytes, 1)), bytes));
}

}  // namespace

void sort_pairs(cudaStream_t stream, Pairs in, Pairs out, std::size_t count, int bits,
                const Allocate& allocate) {
  with_memory(allocate, [&](void* memory, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(memory, bytes, in.keys, out.keys, in.values, out.values,
                                           static_cast<int>(count), 0, bits, stream);
  });
}

void running_sums(cudaStream_t stream, const std::uint32_t* in, std::uint32_t* out,
                  std::size_t count, const Allocate& allocate) {
  with_memory(allocate, [&](void* memory, std::size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(memory, bytes, in, out, static_cast<int>(count), stream);
  });
}

}  // namespace embank::gpu
