#include "gpu/kernels/numbers.cuh"
#include "gpu/kernels/records.h"

namespace embank::gpu {
namespace {

using Formula = UpdateRule::Formula;

template <DType kType, unsigned kWidth>
__device__ void write_column(Teams teams, std::byte* column_start, unsigned width, const float* in,
                             std::size_t i, const InitialRule& initial, Id id) {
  for (unsigned column = teams.lane() * kWidth; column < width; column += teams.size() * kWidth) {
    const Pack<float, kWidth> values = in != nullptr ? load<kWidth>(in + i * width + column)
                                                     : initial_values<kWidth>(initial, id, column);
    store(narrowed<kType>(values), reinterpret_cast<Stored<kType>*>(column_start) + column);
  }
}

template <DType kType, unsigned kWidth>
__global__ void write_kernel(const __grid_constant__ Found found, Teams teams,
                             const __grid_constant__ Columns<const float> in) {
  const std::size_t i = teams.number();
  if (i >= found.count || found.row_indices[i] == kNoRowIndex) return;
  const RowFormat& format = found.format;
  const Id id = found.ids[i];
  std::byte* const record = found.records.record(found.row_indices[i]);
  write_column<kType, kWidth>(teams, record, format.dim, in.rows, i, format.initial_row, id);
  for (unsigned slot = 0; slot < format.slots; ++slot) {
    std::byte* const start = record + format.row_bytes + slot * format.slot_width * sizeof(float);
    const InitialRule& initial = format.initial_slots[slot];
    if (format.slot_width == 1) {
      write_column<DType::float32, 1>(teams, start, 1, in.slots[slot], i, initial, id);
    } else {
      write_column<DType::float32, kWidth>(teams, start, format.dim, in.slots[slot], i, initial,
                                           id);
    }
  }
}

// Row-wise Adagrad's accumulator, and from it each row's learning rate.
__global__ void rates_kernel(Found found, UpdateRule rule, const float* grads, float* rates) {
  const std::size_t i = thread_number() / kSquareSums;
  if (i >= found.count) return;
  const unsigned lane = threadIdx.x % kSquareSums;
  const unsigned dim = found.format.dim;
  float sum = 0;
  for (unsigned column = lane; column < dim; column += kSquareSums) {
    sum += grads[i * dim + column] * grads[i * dim + column];
  }
  for (unsigned half = kSquareSums / 2; half > 0; half /= 2) {
    sum += __shfl_down_sync(group_mask<kSquareSums>(), sum, half, kSquareSums);
  }
  if (lane != 0) return;
  std::byte* const slot = found.records.record(found.row_indices[i]) + found.format.row_bytes;
  rates[i] = rowwise_lr(rule, reinterpret_cast<float*>(slot), sum / static_cast<float>(dim));
}

// The slots that have a number for each column.
template <Formula kFormula>
constexpr unsigned kSlots = kFormula == Formula::sgd || kFormula == Formula::rowwise_adagrad ? 0
                            : kFormula == Formula::adam || kFormula == Formula::ftrl         ? 2
                            : kFormula == Formula::amsgrad                                   ? 3
                                                                                             : 1;

template <DType kType, unsigned kWidth>
__device__ Pack<float, kWidth> load_row(const std::byte* record, unsigned column) {
  return widened<kType>(load<kWidth>(reinterpret_cast<const Stored<kType>*>(record) + column));
}

template <DType kType, unsigned kWidth>
__device__ void store_row(const Pack<float, kWidth>& row, std::byte* record, unsigned column,
                          std::uint64_t rounding_key, const Id* id) {
  const std::uint64_t key = derive_key(rounding_key, static_cast<std::uint64_t>(*id));
  const auto stored = make_pack<Stored<kType>, kWidth>([&](unsigned k) {
    return Codec<kType>::template stochastic<ScalarLanes>(
        row.at[k], column_bits<ScalarLanes>(key, column + k));
  });
  store(stored, reinterpret_cast<Stored<kType>*>(record) + column);
}

// All threads take the same branch on the dtype. That costs little, and cuts the code to a third.
template <Formula kFormula, unsigned kWidth>
__global__ void update_kernel(Found found, Teams teams, UpdateRule rule, const float* grads,
                              const float* rates) {
  const std::size_t i = teams.number();
  if (i >= found.count) return;
  const unsigned dim = found.format.dim;
  const DType dtype = found.format.dtype;
  std::byte* const record = found.records.record(found.row_indices[i]);
  auto* const slots = reinterpret_cast<float*>(record + found.format.row_bytes);
  const float lr = kFormula == Formula::rowwise_adagrad ? rates[i] : rule.lr;

  for (unsigned column = teams.lane() * kWidth; column < dim; column += teams.size() * kWidth) {
    // All loads come first, so that they are in flight together.
    const Pack<float, kWidth> grad = load<kWidth>(grads + i * dim + column);
    Pack<float, kWidth> state[kMaxSlots] = {};
#pragma unroll
    for (unsigned s = 0; s != kSlots<kFormula>; ++s) {
      state[s] = load<kWidth>(slots + s * dim + column);
    }
    Pack<float, kWidth> row =
        dtype == DType::float32   ? load_row<DType::float32, kWidth>(record, column)
        : dtype == DType::float16 ? load_row<DType::float16, kWidth>(record, column)
                                  : load_row<DType::bfloat16, kWidth>(record, column);

#pragma unroll
    for (unsigned k = 0; k < kWidth; ++k) {
      float own[kMaxSlots] = {state[0].at[k], state[1].at[k], state[2].at[k]};
      row.at[k] = optimizer_step<kFormula, ScalarLanes>(rule, lr, row.at[k], grad.at[k], {own, 1});
#pragma unroll
      for (unsigned s = 0; s < kMaxSlots; ++s) state[s].at[k] = own[s];
    }

#pragma unroll
    for (unsigned s = 0; s != kSlots<kFormula>; ++s) store(state[s], slots + s * dim + column);
    if (dtype == DType::float32) {
      store(row, reinterpret_cast<float*>(record) + column);
    } else if (dtype == DType::float16) {
      store_row<DType::float16>(row, record, column, rule.rounding_key, found.ids + i);
    } else {
      store_row<DType::bfloat16>(row, record, column, rule.rounding_key, found.ids + i);
    }
  }
}

}  // namespace

void write_found(cudaStream_t stream, const Found& found, Columns<const float> in) {
  const bool aligned = are_aligned(in.rows, in.slots[0], in.slots[1], in.slots[2]);
  with_dtype(found.format.dtype, [&](auto type) {
    with_packs(found.format.dim, aligned, [&](auto pack, Teams teams) {
      launch(write_kernel<decltype(type)::value, decltype(pack)::value>, stream,
             teams.threads_for(found.count), found, teams, in);
    });
  });
}

void update_found(cudaStream_t stream, const Found& found, const UpdateRule& rule,
                  const float* grads, float* rates) {
  if (rule.formula == Formula::rowwise_adagrad) {
    launch(rates_kernel, stream, found.count * kSquareSums, found, rule, grads, rates);
  }
  with_formula(rule.formula, [&](auto formula) {
    with_packs(found.format.dim, are_aligned(grads), [&](auto pack, Teams teams) {
      launch(update_kernel<decltype(formula)::value, decltype(pack)::value>, stream,
             teams.threads_for(found.count), found, teams, rule, grads, rates);
    });
  });
}

}  // namespace embank::gpu
