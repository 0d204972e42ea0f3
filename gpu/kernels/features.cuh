// One kernel serves all features of a call, so many small tables cost one launch. Each layer of the
// grid takes a feature.
#pragma once

#include "gpu/kernels/feature_view.h"
#include "gpu/kernels/threads.cuh"

namespace embank::gpu {

template <class... Parameters, class... Arguments>
void launch_on_features(void (*kernel)(Features, Parameters...), cudaStream_t stream,
                        const Features& features, const Arguments&... arguments) {
  // Enough to fill a GPU. More would mostly idle, when one feature is far longer than the rest.
  constexpr std::size_t kMostThreads = std::size_t{1} << 17;
  constexpr std::uint32_t kMostLayers = 65535;
  launch_layers(kernel, stream, std::min(features.longest, kMostThreads),
                std::min(features.count, kMostLayers), features, arguments...);
}

template <class Visit>
__device__ void for_own_features(const Features& features, Visit visit) {
  for (unsigned f = blockIdx.y; f < features.count; f += gridDim.y) {
    const FeatureView feature = features.views[f];
    visit(feature);
  }
}

// This thread's share of the numbers below `count`.
template <class Visit>
__device__ void for_own_items(std::size_t count, Visit visit) {
  const std::size_t threads = std::size_t{gridDim.x} * kBlockThreads;
  for (std::size_t i = thread_number(); i < count; i += threads) visit(i);
}

__device__ inline void raise_flag(std::uint32_t* flag) {
  Atomic<std::uint32_t>(*flag).store(1, kRelaxed);
}

__device__ inline bool is_finite(float value) {
  return (__float_as_uint(value) & 0x7f800000) != 0x7f800000;
}

}  // namespace embank::gpu
