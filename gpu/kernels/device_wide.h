// The only calls into CUB's device-wide algorithms. The tests' emulation replaces them.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <functional>

namespace embank::gpu {

// Gives device memory that lasts until the stream has passed the call.
using Allocate = std::function<void*(std::size_t bytes)>;

struct Pairs {
  std::uint32_t* keys = nullptr;
  std::uint32_t* values = nullptr;
};

// A stable sort by the keys' low `bits`.
void sort_pairs(cudaStream_t stream, Pairs in, Pairs out, std::size_t count, int bits,
                const Allocate& allocate);

// out[i] = in[0] + ... + in[i]
void running_sums(cudaStream_t stream, const std::uint32_t* in, std::uint32_t* out,
                  std::size_t count, const Allocate& allocate);

}  // namespace embank::gpu
