// A call's features as kernels see them. Their ids, laid end to end, are the call's entries.
#pragma once

#include <cstdint>

#include "embank/data.h"
#include "embank/spec.h"

namespace embank::gpu {

struct FeatureView {
  const Id* ids = nullptr;
  const std::int64_t* offsets = nullptr;  // Null without bags.
  const float* weights = nullptr;
  const float* grads = nullptr;
  std::uint64_t vocabulary_size = 0;  // 0 for none.
  std::size_t bags = 0;
  std::uint32_t count = 0;
  std::uint32_t first_entry = 0;
  std::uint32_t dim = 0;
  // The shards of all tables of the call are numbered consecutively. Such a number is an owner.
  std::uint32_t first_owner = 0;
  std::uint32_t shards = 1;
  Combiner combiner = Combiner::sum;
};

struct Features {
  const FeatureView* views = nullptr;  // On the GPU.
  std::uint32_t count = 0;
  std::size_t longest = 0;  // The most ids or offsets of any.
};

}  // namespace embank::gpu
