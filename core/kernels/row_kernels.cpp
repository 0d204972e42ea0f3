#include "core/kernels/row_kernels.h"

#include "core/kernels/arithmetic/scalar_lanes.h"
#include "core/kernels/specialize.h"

// Highway reads this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/kernels/row_kernels.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace embank::HWY_NAMESPACE {
namespace {

#include "core/kernels/arithmetic/functions-inl.h"

#include "core/kernels/arithmetic/dtypes-inl.h"
#include "core/kernels/arithmetic/optimizers-inl.h"
#include "core/kernels/arithmetic/random-inl.h"
#include "core/kernels/arithmetic/simd_lanes-inl.h"
// After the lanes that it is made of.
#include "core/kernels/arithmetic/four_lanes-inl.h"

using Formula = UpdateRule::Formula;

// Calls visit(i) for each record, some rows behind the prefetches.
template <class Fetch, class Visit>
HWY_INLINE void pipeline(std::size_t count, std::size_t bytes, Fetch fetch, Visit visit) {
  const std::size_t distance = prefetch_distance(bytes);
  for (std::size_t i = 0; i < distance && i < count; ++i) fetch(i);
  for (std::size_t i = 0; i < count; ++i) {
    if (i + distance < count) fetch(i + distance);
    visit(i);
  }
}

// The initial values of the columns from `first` on, before they are rounded to a dtype.
HWY_NOINLINE HWY_FLATTEN void draw_numbers(InitialRule rule, Id id, std::size_t first, float* out,
                                           std::size_t count) {
  const std::uint64_t key = derive_key(rule.key, static_cast<std::uint64_t>(id));
  const auto draw = [&]<class L>(L, std::size_t i) HWY_ATTR {
    L::store(initial_value<L>(rule, key, static_cast<std::uint32_t>(first + i)), out + i);
  };
  std::size_t done = 0;
  for (; done + FourLanes::kCount <= count; done += FourLanes::kCount) draw(FourLanes(), done);
  for_each_column(count - done, [&](auto lanes, std::size_t i) HWY_ATTR { draw(lanes, done + i); });
}

// Initial values as a row of this dtype would hold them, so that storing a row does not change it.
template <DType kType>
HWY_NOINLINE void initial_numbers(const InitialRule& rule, Id id, float* out, std::size_t width) {
  draw_numbers(rule, id, 0, out, width);
  if constexpr (kType == DType::float32) return;
  for_each_column(width, [&]<class L>(L, std::size_t column) HWY_ATTR {
    const auto value = L::load(out + column);
    L::store(Codec<kType>::template widen<L>(Codec<kType>::template nearest<L>(value)),
             out + column);
  });
}

template <DType kType>
HWY_INLINE void narrow_row(const float* in, void* row, std::size_t width) {
  auto* const stored = static_cast<typename Codec<kType>::Stored*>(row);
  for_each_column(width, [&]<class L>(L, std::size_t column) HWY_ATTR {
    L::store(Codec<kType>::template nearest<L>(L::load(in + column)), stored + column);
  });
}

// Reads `width` numbers from `offset` bytes into each record.
template <DType kType>
HWY_NOINLINE HWY_FLATTEN void read_column(const InitialRule& initial, std::size_t offset,
                                          std::size_t width, const std::byte* const* records,
                                          Selection batch, float* out, Writes writes) {
  using Stored = typename Codec<kType>::Stored;
  const std::size_t bytes = width * sizeof(Stored);
  const RowWriter writer(out, width, writes);
  pipeline(
      batch.size(), bytes,
      [&](std::size_t i) HWY_ATTR {
        if (records[i] != nullptr) prefetch(records[i] + offset, bytes);
        if (!writer.streams() || records[i] == nullptr)
          prefetch(out + batch.position(i) * width, width * sizeof(float));
      },
      [&](std::size_t i) HWY_ATTR {
        float* const target = out + batch.position(i) * width;
        if (records[i] == nullptr)
          return initial_numbers<kType>(initial, batch.ids[i], target, width);
        const auto* const stored = reinterpret_cast<const Stored*>(records[i] + offset);
        writer.write(target, [&]<class L>(L, std::size_t column) HWY_ATTR {
          return Codec<kType>::template widen<L>(L::load(stored + column));
        });
      });
}

template <DType kType>
HWY_NOINLINE void write_column(InitialRule initial, std::size_t offset, std::size_t width,
                               std::byte* const* records, Selection batch, const float* in) {
  using Stored = typename Codec<kType>::Stored;
  const std::size_t bytes = width * sizeof(Stored);
  pipeline(
      batch.size(), bytes, [&](std::size_t i) HWY_ATTR { prefetch(records[i] + offset, bytes); },
      [&](std::size_t i) HWY_ATTR {
        auto* const stored = reinterpret_cast<Stored*>(records[i] + offset);
        if (in != nullptr) return narrow_row<kType>(in + batch.position(i) * width, stored, width);
        if constexpr (kType == DType::float32) {
          draw_numbers(initial, batch.ids[i], 0, stored, width);
        } else {
          std::array<float, 256> drawn;
          for (std::size_t first = 0; first < width; first += drawn.size()) {
            const std::size_t count = std::min(drawn.size(), width - first);
            draw_numbers(initial, batch.ids[i], first, drawn.data(), count);
            narrow_row<kType>(drawn.data(), stored + first, count);
          }
        }
      });
}

HWY_INLINE float mean_square(const float* values, std::size_t width) {
  std::array<float, kSquareSums> sums{};
  for_each_column(width, [&]<class L>(L, std::size_t column) HWY_ATTR {
    float* const sum = sums.data() + column % kSquareSums;
    L::store(L::load(sum) + L::load(values + column) * L::load(values + column), sum);
  });
  for (std::size_t half = kSquareSums / 2; half > 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0] / static_cast<float>(width);
}

template <Formula kFormula, DType kType>
HWY_INLINE void update_row(const UpdateRule& rule, Id id, void* row, float* slots,
                           std::size_t slot_stride, const float* grads, std::size_t width) {
  using Type = Codec<kType>;
  auto* const stored = static_cast<typename Type::Stored*>(row);
  const std::uint64_t key = derive_key(rule.rounding_key, static_cast<std::uint64_t>(id));
  float lr = rule.lr;
  if constexpr (kFormula == Formula::rowwise_adagrad) {
    lr = rowwise_lr(rule, slots, mean_square(grads, width));
  }
  constexpr bool kSlotPerColumn = kFormula != Formula::sgd && kFormula != Formula::rowwise_adagrad;
  for_each_column(width, [&]<class L>(L, std::size_t column) HWY_ATTR {
    const auto updated = optimizer_step<kFormula, L>(
        rule, lr, Type::template widen<L>(L::load(stored + column)), L::load(grads + column),
        SlotLanes<L>{kSlotPerColumn ? slots + column : nullptr, slot_stride});
    const auto noise = column_bits<L>(key, static_cast<std::uint32_t>(column));
    L::store(Type::template stochastic<L>(updated, noise), stored + column);
  });
}

// The rule comes by value: the compiler then knows that no store to a row can change it.
template <Formula kFormula, DType kType>
HWY_NOINLINE HWY_FLATTEN void update_batch(const RowFormat& format, UpdateRule rule,
                                           std::byte* const* records, Selection batch,
                                           const float* grads) {
  const std::size_t dim = format.dim;
  const std::size_t row_bytes = format.row_bytes;
  const std::size_t record_bytes = format.record_bytes;
  pipeline(
      batch.size(), record_bytes,
      [&](std::size_t i) HWY_ATTR {
        prefetch(records[i], record_bytes);
        prefetch(grads + batch.position(i) * dim, dim * sizeof(float));
      },
      [&](std::size_t i) HWY_ATTR {
        update_row<kFormula, kType>(rule, batch.ids[i], records[i],
                                    reinterpret_cast<float*>(records[i] + row_bytes), dim,
                                    grads + batch.position(i) * dim, dim);
      });
}

std::size_t slot_offset(const RowFormat& format, std::size_t slot) {
  return format.row_bytes + slot * format.slot_width * sizeof(float);
}

void read_records(const RowFormat& format, const std::byte* const* records, Selection batch,
                  Columns<float> out) {
  if (out.rows != nullptr) {
    with_dtype(format.dtype, [&](auto type) HWY_ATTR {
      read_column<type()>(format.initial_row, 0, format.dim, records, batch, out.rows, out.writes);
    });
  }
  for (std::size_t slot = 0; slot < format.slots; ++slot) {
    if (out.slots[slot] == nullptr) continue;
    read_column<DType::float32>(format.initial_slots[slot], slot_offset(format, slot),
                                format.slot_width, records, batch, out.slots[slot], out.writes);
  }
}

void write_records(const RowFormat& format, std::byte* const* records, Selection batch,
                   Columns<const float> in) {
  with_dtype(format.dtype, [&](auto type) HWY_ATTR {
    write_column<type()>(format.initial_row, 0, format.dim, records, batch, in.rows);
  });
  for (std::size_t slot = 0; slot < format.slots; ++slot) {
    write_column<DType::float32>(format.initial_slots[slot], slot_offset(format, slot),
                                 format.slot_width, records, batch, in.slots[slot]);
  }
}

void update_records(const RowFormat& format, const UpdateRule& rule, std::byte* const* records,
                    Selection batch, const float* grads) {
  with_formula(rule.formula, [&]<Formula kFormula>(Constant<kFormula>) HWY_ATTR {
    with_dtype(format.dtype, [&](auto type) HWY_ATTR {
      update_batch<kFormula, type()>(format, rule, records, batch, grads);
    });
  });
}

void update_numbers(UpdateRule rule, float* weights, float* slots, std::size_t slot_stride,
                    const float* grads, std::size_t width) {
  with_formula(rule.formula, [&](auto formula) HWY_ATTR {
    update_row<formula(), DType::float32>(rule, 0, weights, slots, slot_stride, grads, width);
  });
}

void narrow_numbers(DType dtype, std::span<const float> in, std::uint16_t* out) {
  dtype == DType::float16 ? narrow_row<DType::float16>(in.data(), out, in.size())
                          : narrow_row<DType::bfloat16>(in.data(), out, in.size());
}

void widen_numbers(DType dtype, std::span<const std::uint16_t> in, float* out) {
  for_each_column(in.size(), [&]<class L>(L, std::size_t i) HWY_ATTR {
    const auto stored = L::load(in.data() + i);
    L::store(dtype == DType::float16 ? Codec<DType::float16>::widen<L>(stored)
                                     : Codec<DType::bfloat16>::widen<L>(stored),
             out + i);
  });
}

void fill_initial(const InitialRule& rule, Id id, float* out, std::size_t width) {
  initial_numbers<DType::float32>(rule, id, out, width);
}

}  // namespace
}  // namespace embank::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace embank {

HWY_EXPORT(read_records);
HWY_EXPORT(write_records);
HWY_EXPORT(update_records);
HWY_EXPORT(update_numbers);
HWY_EXPORT(fill_initial);
HWY_EXPORT(narrow_numbers);
HWY_EXPORT(widen_numbers);

void narrow_numbers(DType dtype, std::span<const float> in, std::uint16_t* out) {
  HWY_DYNAMIC_DISPATCH(narrow_numbers)(dtype, in, out);
}

void widen_numbers(DType dtype, std::span<const std::uint16_t> in, float* out) {
  HWY_DYNAMIC_DISPATCH(widen_numbers)(dtype, in, out);
}

void read_records(const RowFormat& format, const std::byte* const* records, Selection batch,
                  Columns<float> out) {
  HWY_DYNAMIC_DISPATCH(read_records)(format, records, batch, out);
}

void write_records(const RowFormat& format, std::byte* const* records, Selection batch,
                   Columns<const float> in) {
  HWY_DYNAMIC_DISPATCH(write_records)(format, records, batch, in);
}

void update_records(const RowFormat& format, const UpdateRule& rule, std::byte* const* records,
                    Selection batch, const float* grads) {
  HWY_DYNAMIC_DISPATCH(update_records)(format, rule, records, batch, grads);
}

void update_numbers(const UpdateRule& rule, float* weights, float* slots, std::size_t slot_stride,
                    const float* grads, std::size_t width) {
  HWY_DYNAMIC_DISPATCH(update_numbers)(rule, weights, slots, slot_stride, grads, width);
}

void fill_initial(const InitialRule& rule, Id id, float* out, std::size_t width) {
  HWY_DYNAMIC_DISPATCH(fill_initial)(rule, id, out, width);
}

}  // namespace embank
#endif
