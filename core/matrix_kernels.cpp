#include "core/matrix_kernels.h"

#include <algorithm>

#include "core/arithmetic/scalar_lanes.h"

// Highway reads this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/matrix_kernels.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace embank::HWY_NAMESPACE {
namespace {

#include "core/arithmetic/pooling-inl.h"
#include "core/arithmetic/simd_lanes-inl.h"

HWY_INLINE void copy_row(const float* from, float* to, std::size_t dim) {
  for_each_column(dim, [&]<class L>(L, std::size_t column)
                           HWY_ATTR { L::store(L::load(from + column), to + column); });
}

HWY_INLINE void add_row(const float* from, float* to, std::size_t dim) {
  for_each_column(dim, [&]<class L>(L, std::size_t column) HWY_ATTR {
    L::store(L::load(to + column) + L::load(from + column), to + column);
  });
}

HWY_INLINE void add_scaled_row(float scale, const float* from, float* to, std::size_t dim) {
  for_each_column(dim, [&]<class L>(L, std::size_t column) HWY_ATTR {
    L::store(L::load(to + column) + L::number(scale) * L::load(from + column), to + column);
  });
}

HWY_INLINE void clear_row(float* row, std::size_t dim) {
  for_each_column(
      dim, [&]<class L>(L, std::size_t column) HWY_ATTR { L::store(L::number(0), row + column); });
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
    clear_row(pooled, dim);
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

void add_gradients(GradientSums& sums, const std::uint32_t* numbers, Selection batch,
                   const float* grads) {
  const std::size_t dim = sums.dim;
  const std::size_t distance = prefetch_distance(dim * sizeof(float));
  float* const first_sum = sums.sums;
  std::uint32_t started = sums.started;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    if (i + distance < batch.size()) {
      prefetch(grads + batch.position(i + distance) * dim, dim * sizeof(float));
      prefetch(first_sum + numbers[i + distance] * dim, dim * sizeof(float));
    }
    const float* const grad = grads + batch.position(i) * dim;
    float* const sum = first_sum + numbers[i] * dim;
    if (numbers[i] == started) {
      copy_row(grad, sum, dim);
      ++started;
    } else {
      add_row(grad, sum, dim);
    }
  }
  sums.started = started;
}

void add_bag_gradients(GradientSums& sums, const std::uint32_t* numbers, const BagLayout& bags,
                       const float* grads) {
  const std::size_t dim = sums.dim;
  for (std::size_t bag = 0; bag + 1 < bags.offsets.size(); ++bag) {
    const std::int64_t first = bags.offsets[bag];
    const std::int64_t end = bags.offsets[bag + 1];
    const float divisor = bag_divisor(bags.combiner, bags.weights, first, end);
    for (std::int64_t i = first; i < end; ++i) {
      float* const sum = sums.sums + numbers[i] * dim;
      if (numbers[i] == sums.started) {
        clear_row(sum, dim);
        ++sums.started;
      }
      if (divisor == 0) continue;
      add_scaled_row(entry_weight(bags.weights, i) / divisor, grads + bag * dim, sum, dim);
    }
  }
}

void add_numbers(float* sums, std::span<const float> values) {
  add_row(values.data(), sums, values.size());
}

// As integers, magnitudes sort like the numbers, with infinity and then NaN on top.
HWY_INLINE bool overflows(const float* values, std::size_t count, float threshold) {
  const SimdLanes::IntegerTag integers;
  auto widest = hn::Zero(integers);
  std::size_t i = 0;
  for (; i + SimdLanes::kCount <= count; i += SimdLanes::kCount) {
    widest = hn::Max(widest, hn::BitCast(integers, hn::Abs(SimdLanes::load(values + i))));
  }
  const auto limit = static_cast<std::int32_t>(ScalarLanes::bits_of(threshold));
  bool found = !hn::AllTrue(integers, widest < hn::Set(integers, limit));
  for (; i < count; ++i) found = found || !(std::abs(values[i]) < threshold);
  return found;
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
  for (std::size_t i = 0; i < batch.size(); ++i) {
    if (i + distance < batch.size()) {
      prefetch(matrix + batch.position(i + distance) * dim, dim * sizeof(float));
    }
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

void add_gradients(GradientSums& sums, const std::uint32_t* numbers, Selection batch,
                   const float* grads) {
  HWY_DYNAMIC_DISPATCH(add_gradients)(sums, numbers, batch, grads);
}

void add_bag_gradients(GradientSums& sums, const std::uint32_t* numbers, const BagLayout& bags,
                       const float* grads) {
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
