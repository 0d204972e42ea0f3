// The CPU's loops over float32 matrices of `dim` columns: duplicates, bags and checks. Every
// instruction set gives the same bits.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "core/kernels/selection.h"
#include "embank/spec.h"

namespace embank {

// Bag b holds entries offsets[b] to offsets[b + 1] - 1. The offsets must have been checked.
struct BagLayout {
  std::span<const std::int64_t> offsets;
  const float* weights = nullptr;  // One for each entry, or null for all ones.
  Combiner combiner = Combiner::sum;
};

// out[i] = rows[numbers[i]]
void expand_rows(const float* rows, std::span<const std::uint32_t> numbers, std::size_t dim,
                 float* out, Writes writes);

// out[b] = the pooled rows[numbers[i]] of bag b, added in the order given.
void pool_rows(const float* rows, const std::uint32_t* numbers, const BagLayout& bags,
               std::size_t dim, float* out);

// An id's gradients are added up in runs of this many, in the order given, and then the runs' sums
// in order. A GPU gives each run to other threads, and gets the same bits.
inline constexpr std::uint32_t kRunLength = 64;

// Sums of gradients by distinct id. They need no clearing, and are complete after finish().
struct GradientSums {
  GradientSums(float* sums, std::size_t ids, std::size_t dim) : sums(sums), dim(dim), counts(ids) {}

  // Sets the id's full run aside, so that `sums` can take the next.
  void close_run(std::uint32_t number);
  void finish();

  float* sums;
  std::size_t dim;
  std::vector<std::uint32_t> counts;
  std::unordered_map<std::uint32_t, Array<float>> earlier_runs;
  // No sum is larger than this, give or take rounding. Infinity or NaN if nothing is known.
  double bound = 0;
};

// Row i starts `stride` numbers after row i - 1, so these may be some columns of a wider matrix.
struct StridedRows {
  const float* first = nullptr;
  std::size_t stride = 0;

  const float* row(std::size_t i) const { return first + i * stride; }
};

// sums[numbers[i]] += grads[batch.position(i)]
void add_gradients(GradientSums& sums, const std::uint32_t* numbers, Selection batch,
                   StridedRows grads);

// The backward pass of pool_rows. `grads` has a row for each bag.
void add_bag_gradients(GradientSums& sums, const std::uint32_t* numbers, const BagLayout& bags,
                       StridedRows grads);

// sums[i] += values[i]
void add_numbers(float* sums, std::span<const float> values);

// The first value that is NaN, or whose magnitude is `threshold` or more.
std::optional<std::size_t> find_overflow(std::span<const float> values, float threshold);

// The first i for which row batch.position(i) has such a value.
std::optional<std::size_t> find_overflowing_row(const float* matrix, Selection batch,
                                                std::size_t dim, float threshold);

}  // namespace embank
