#include "core/kernels/matrix_kernels.h"

#include <algorithm>
#include <array>
#include <limits>

#include "core/kernels/arithmetic/scalar_lanes.h"

// Highway reads this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/kernels/matrix_kernels.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace embank::HWY_NAMESPACE {
namespace {

#include "core/kernels/arithmetic/pooling-inl.h"
#include "core/kernels/arithmetic/simd_lanes-inl.h"

// The largest magnitude seen. As integers, magnitudes sort like the numbers, with infinity and then
// NaN on top.
class Largest {
 public:
  HWY_INLINE Largest() : lanes_(hn::Zero(SimdLanes::IntegerTag())) {}

  HWY_INLINE SimdLanes::Float note(SimdLanes::Float value) {
    lanes_ = hn::Max(lanes_, hn::BitCast(SimdLanes::IntegerTag(), hn::Abs(value)));
    return value;
  }
  HWY_INLINE float note(float value) {
    tail_ = std::max(tail_, ScalarLanes::bits_of(std::abs(value)));
    return value;
  }
  HWY_INLINE float get() const {
    const auto bits =
        static_cast<std::uint32_t>(hn::GetLane(hn::MaxOfLanes(SimdLanes::IntegerTag(), lanes_)));
    return ScalarLanes::from_bits(std::max(bits, tail_));
  }

 private:
  hn::Vec<SimdLanes::IntegerTag> lanes_;
  std::uint32_t tail_ = 0;
};

HWY_INLINE void add_scaled_row(float scale, const float* from, float* to, std::size_t dim) {
  for_each_column(dim, [&]<class L>(L, std::size_t column) HWY_ATTR {
    L::store(L::load(to + column) + L::number(scale) * L::load(from + column), to + column);
  });
}

HWY_INLINE void fill_row(float* row, float value, std::size_t dim) {
  for_each_column(dim, [&]<class L>(L, std::size_t column)
                           HWY_ATTR { L::store(L::number(value), row + column); });
}

void expand_rows(const float* rows, std::span<const std::uint32_t> numbers, std::size_t dim,
                 float* out, Writes writes) {
  const std::size_t distance = prefetch_distance(dim * sizeof(float));
  const RowWriter writer(out, dim, writes);
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    if (i + distance < numbers.size()) {
      prefetch(rows + numbers[i + distance] * dim, dim * sizeof(float));
    }
    const float* const row = rows + numbers[i] * dim;
    writer.write(out + i * dim,
                 [&]<class L>(L, std::size_t column) HWY_ATTR { return L::load(row + column); });
  }
}

void pool_rows(const float* rows, const std::uint32_t* numbers, const BagLayout& bags,
               std::size_t dim, float* out) {
  const auto distance = static_cast<std::int64_t>(prefetch_distance(dim * sizeof(float)));
  for (std::size_t bag = 0; bag + 1 < bags.offsets.size(); ++bag) {
    const std::int64_t first = bags.offsets[bag];
    const std::int64_t end = bags.offsets[bag + 1];
    float* const pooled = out + bag * dim;
    fill_row(pooled, 0, dim);
    const float divisor = bag_divisor(bags.combiner, bags.weights, first, end);
    if (divisor == 0) continue;
    for (std::int64_t i = first; i < end; ++i) {
      if (i + distance < bags.offsets.back()) {
        prefetch(rows + numbers[i + distance] * dim, dim * sizeof(float));
      }
      add_scaled_row(entry_weight(bags.weights, i), rows + numbers[i] * dim, pooled, dim);
    }
    if (divisor == 1) continue;
    for_each_column(dim, [&]<class L>(L, std::size_t column) HWY_ATTR {
      L::store(L::load(pooled + column) / L::number(divisor), pooled + column);
    });
  }
}

// Counts a gradient of this id, and gives the row to add it to: `empty` for the first of a run.
HWY_INLINE const float* sum_so_far(GradientSums& sums, std::uint32_t number, const float* empty) {
  const std::uint32_t earlier = sums.counts[number]++;
  // Only a multiple of the run's length has its lowest bit that high. One branch, seldom taken.
  if (HWY_UNLIKELY((earlier & (0U - earlier)) >= kRunLength)) sums.close_run(number);
  // An array in place of a branch, which would often be mispredicted.
  const std::array<const float*, 2> choices{sums.sums + number * sums.dim, empty};
  return choices[earlier % kRunLength == 0 ? 1 : 0];
}
static_assert(std::has_single_bit(kRunLength));

HWY_FLATTEN void add_gradients(GradientSums& sums, const std::uint32_t* numbers, Selection batch,
                               StridedRows grads) {
  Largest largest;
  const std::size_t dim = sums.dim;
  const std::size_t distance = prefetch_distance(dim * sizeof(float));
  float* const first_sum = sums.sums;
  const std::vector<float> empty(dim, kEmptySum);
  for (std::size_t i = 0; i < batch.size(); ++i) {
    if (i + distance < batch.size()) {
      prefetch(grads.row(batch.position(i + distance)), dim * sizeof(float));
      prefetch(first_sum + numbers[i + distance] * dim, dim * sizeof(float));
    }
    const float* const grad = grads.row(batch.position(i));
    float* const sum = first_sum + numbers[i] * dim;
    const float* const so_far = sum_so_far(sums, numbers[i], empty.data());
    for_each_column(dim, [&]<class L>(L, std::size_t column) HWY_ATTR {
      L::store(L::load(so_far + column) + largest.note(L::load(grad + column)), sum + column);
    });
  }
  sums.bound += static_cast<double>(batch.size()) * largest.get();
}

void add_bag_gradients(GradientSums& sums, const std::uint32_t* numbers, const BagLayout& bags,
                       StridedRows grads) {
  sums.bound = std::numeric_limits<double>::infinity();  // Weights can be any size.
  const std::size_t dim = sums.dim;
  const auto distance = static_cast<std::int64_t>(prefetch_distance(dim * sizeof(float)));
  const std::vector<float> empty(dim, kEmptySum);
  for (std::size_t bag = 0; bag + 1 < bags.offsets.size(); ++bag) {
    const std::int64_t first = bags.offsets[bag];
    const std::int64_t end = bags.offsets[bag + 1];
    const float divisor = bag_divisor(bags.combiner, bags.weights, first, end);
    const float* const grad = grads.row(bag);
    for (std::int64_t i = first; i < end; ++i) {
      if (i + distance < bags.offsets.back()) {
        prefetch(sums.sums + numbers[i + distance] * dim, dim * sizeof(float));
      }
      float* const sum = sums.sums + numbers[i] * dim;
      const float* const so_far = sum_so_far(sums, numbers[i], empty.data());
      const float share = entry_share(bags.weights, i, divisor);
      for_each_column(dim, [&]<class L>(L, std::size_t column) HWY_ATTR {
        L::store(L::load(so_far + column) + L::number(share) * L::load(grad + column),
                 sum + column);
      });
    }
  }
}

void add_numbers(float* sums, std::span<const float> values) {
  add_scaled_row(1, values.data(), sums, values.size());
}

HWY_INLINE bool overflows(const float* values, std::size_t count, float threshold) {
  Largest largest;
  for_each_column(count,
                  [&]<class L>(L, std::size_t i) HWY_ATTR { largest.note(L::load(values + i)); });
  return !(largest.get() < threshold);
}

std::optional<std::size_t> find_overflow(std::span<const float> values, float threshold) {
  if (!overflows(values.data(), values.size(), threshold)) return std::nullopt;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!(std::abs(values[i]) < threshold)) return i;
  }
  return std::nullopt;
}

std::optional<std::size_t> find_overflowing_row(const float* matrix, Selection batch,
                                                std::size_t dim, float threshold) {
  const std::size_t distance = prefetch_distance(dim * sizeof(float));
  Largest largest;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    if (i + distance < batch.size()) {
      prefetch(matrix + batch.position(i + distance) * dim, dim * sizeof(float));
    }
    const float* const row = matrix + batch.position(i) * dim;
    for_each_column(
        dim, [&]<class L>(L, std::size_t column) HWY_ATTR { largest.note(L::load(row + column)); });
  }
  if (largest.get() < threshold) return std::nullopt;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    if (overflows(matrix + batch.position(i) * dim, dim, threshold)) return i;
  }
  return std::nullopt;
}

}  // namespace
}  // namespace embank::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace embank {

HWY_EXPORT(expand_rows);
HWY_EXPORT(pool_rows);
HWY_EXPORT(add_gradients);
HWY_EXPORT(add_bag_gradients);
HWY_EXPORT(add_numbers);
HWY_EXPORT(find_overflow);
HWY_EXPORT(find_overflowing_row);

void expand_rows(const float* rows, std::span<const std::uint32_t> numbers, std::size_t dim,
                 float* out, Writes writes) {
  HWY_DYNAMIC_DISPATCH(expand_rows)(rows, numbers, dim, out, writes);
}

void pool_rows(const float* rows, const std::uint32_t* numbers, const BagLayout& bags,
               std::size_t dim, float* out) {
  HWY_DYNAMIC_DISPATCH(pool_rows)(rows, numbers, bags, dim, out);
}

HWY_NOINLINE void GradientSums::close_run(std::uint32_t number) {
  const std::span<const float> run(sums + number * dim, dim);
  Array<float>& earlier = earlier_runs[number];
  if (earlier.empty()) {
    earlier = Array<float>::copy_of(run);
  } else {
    add_numbers(earlier.data(), run);
  }
}

void GradientSums::finish() {
  for (const auto& [number, earlier] : earlier_runs) add_numbers(sums + number * dim, earlier);
  earlier_runs.clear();
}

void add_gradients(GradientSums& sums, const std::uint32_t* numbers, Selection batch,
                   StridedRows grads) {
  HWY_DYNAMIC_DISPATCH(add_gradients)(sums, numbers, batch, grads);
}

void add_bag_gradients(GradientSums& sums, const std::uint32_t* numbers, const BagLayout& bags,
                       StridedRows grads) {
  HWY_DYNAMIC_DISPATCH(add_bag_gradients)(sums, numbers, bags, grads);
}

void add_numbers(float* sums, std::span<const float> values) {
  HWY_DYNAMIC_DISPATCH(add_numbers)(sums, values);
}

std::optional<std::size_t> find_overflow(std::span<const float> values, float threshold) {
  return HWY_DYNAMIC_DISPATCH(find_overflow)(values, threshold);
}

std::optional<std::size_t> find_overflowing_row(const float* matrix, Selection batch,
                                                std::size_t dim, float threshold) {
  return HWY_DYNAMIC_DISPATCH(find_overflowing_row)(matrix, batch, dim, threshold);
}

}  // namespace embank
#endif
