#pragma once

#include "gpu/gpu.h"
#include "tests/storage/backend.h"

namespace embank::testing {

#if defined(EMBANK_EMULATED_CUDA)
inline constexpr bool kEmulated = true;
#else
inline constexpr bool kEmulated = false;
#endif

// Sizes at which a few thousand rows take many trips, pieces, blocks and segments.
inline constexpr gpu::Sizes kSmall{
    .trip_bytes = 16384, .piece_ids = 300, .block_bytes = 16384, .segment_bits = 5};

// A caller with a stream of its own on one GPU.
class Caller {
 public:
  explicit Caller(
      gpu::Gpu& gpu, std::function<void()> keep_waiting = [] {}) {
    const gpu::CurrentDevice current(gpu.device());
    own_ = gpu::make_stream();
    stream = {gpu.device(), reinterpret_cast<std::uintptr_t>(own_.get())};
    batch = gpu::make_batch(gpu, stream, std::move(keep_waiting));
  }

  // With `shift`, the copy starts that many floats past an aligned address.
  template <class T>
  std::span<const T> upload(std::span<const T> values, std::size_t shift = 0) const {
    if (values.empty()) return {};
    void* const copy = batch->allocate(values.size_bytes() / 4 + shift).data() + shift;
    batch->upload(copy, values.data(), values.size_bytes());
    return {static_cast<const T*>(copy), values.size()};
  }

  // Its `out` gets room of its own.
  DeviceFeature upload(DeviceFeature feature, std::uint32_t dim, std::size_t shift = 0) const {
    const std::size_t numbers = rows_of(feature) * dim;
    if (feature.grads != nullptr)
      feature.grads = upload<float>({feature.grads, numbers}, shift).data();
    if (feature.out != nullptr) feature.out = batch->allocate(numbers + shift).data() + shift;
    if (feature.bags && feature.bags->weights != nullptr) {
      feature.bags->weights = upload<float>({feature.bags->weights, feature.ids.size()}).data();
    }
    if (feature.bags) feature.bags->offsets = upload(feature.bags->offsets);
    feature.ids = upload(feature.ids);
    return feature;
  }

 private:
  gpu::Stream own_;

 public:
  DeviceStream stream;
  std::unique_ptr<DeviceBatch> batch;
};

}  // namespace embank::testing
