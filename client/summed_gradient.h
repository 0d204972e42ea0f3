// Sums one feature's gradient by id ahead of its push, as a framework's backward pass does. The
// caller's matrix is read once, and the push then neither copies nor numbers anything again.
#pragma once

#include "core/kernels/distinct.h"
#include "core/kernels/matrix_kernels.h"
#include "embank/client.h"

namespace embank {

// What a pull has found out about one feature. It only saves work, so it may be out of date.
struct Numbering {
  std::uint32_t shards = 1;  // Of all nodes.
  std::uint32_t partition_bits = 0;
  std::optional<Distinct> distinct;  // Sorted by shard, if the pull needed it.
};

// A finite row for each distinct id. Nothing may write to it, since a push is answered before the
// shards have read it.
struct SummedGradient {
  Distinct distinct;
  std::uint32_t dim = 0;
  Array<const float> values;

  // The factor must be from -1 to 1, so that the result is finite too.
  SummedGradient times(float factor) const;
  // A copy in order of first appearance, which depends on the batch alone.
  Rows in_batch_order() const;
  // The feature's ids without the first appearance of each.
  Array<const Id> repeats() const;
};

struct GradientToSum {
  const Feature* feature = nullptr;  // A pull has checked it. Bags must name their combiner.
  const Numbering* numbering = nullptr;
  StridedRows rows;
  std::uint32_t dim = 0;
  std::optional<Id> padding;  // This id takes no gradient. Not for bags.
};

// Each result has the bits that a push of that gradient would apply. There is none for a gradient
// that a push would refuse for a NaN or an infinity.
std::vector<std::optional<SummedGradient>> sum_ahead(std::span<const GradientToSum> gradients);

}  // namespace embank
