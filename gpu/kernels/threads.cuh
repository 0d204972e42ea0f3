// How kernels are launched, and how their threads share out a batch.
#pragma once

#include <cuda_runtime.h>
#include <cuda/atomic>

#include <algorithm>
#include <bit>

#include "gpu/runtime.h"

namespace embank::gpu {

inline constexpr unsigned kBlockThreads = 256;

// Kernels need no ordering between threads beyond their barriers and their end.
inline constexpr auto kRelaxed = cuda::std::memory_order_relaxed;

template <class T>
using Atomic = cuda::atomic_ref<T, cuda::thread_scope_device>;

// Rounds `threads` up to whole blocks. `layers` is the grid's y.
template <class... Parameters, class... Arguments>
void launch_layers(void (*kernel)(Parameters...), cudaStream_t stream, std::size_t threads,
                   unsigned layers, const Arguments&... arguments) {
  if (threads == 0 || layers == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>((threads - 1) / kBlockThreads + 1), layers);
  config.blockDim = dim3(kBlockThreads);
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), cudaStream_t stream, std::size_t threads,
            const Arguments&... arguments) {
  launch_layers(kernel, stream, threads, 1, arguments...);
}

__device__ inline std::size_t thread_number() {
  return std::size_t{blockIdx.x} * kBlockThreads + threadIdx.x;
}

// Neighbouring threads that share one item, such as a row. A team's size is a power of two.
class Teams {
 public:
  // For items that have this many parts.
  explicit Teams(std::size_t parts)
      : bits_(static_cast<unsigned>(
            std::countr_zero(std::bit_ceil(std::min<std::size_t>(parts, kBlockThreads))))) {}

  std::size_t threads_for(std::size_t items) const { return items << bits_; }

  __device__ unsigned size() const { return 1U << bits_; }
  __device__ unsigned lane() const { return threadIdx.x & (size() - 1); }
  __device__ std::size_t number() const { return thread_number() >> bits_; }

 private:
  unsigned bits_;
};

// For shuffles and votes among the kSize threads that this one belongs with.
template <unsigned kSize>
__device__ unsigned group_mask() {
  static_assert(kSize < 32);
  return ((1U << kSize) - 1) << (threadIdx.x % 32 / kSize * kSize);
}

}  // namespace embank::gpu
