#include "gpu/kernels/numbers.cuh"
#include "gpu/kernels/records.h"

namespace embank::gpu {
namespace {

// A thread has the loads of this many rows in flight before it uses the first.
constexpr unsigned kRowsAtOnce = 4;

// The kernels below read from a source: locate(i) gives row i's numbers, or null if it has none,
// and then made_up(i, column) gives what it reads as.
template <DType kType>
struct StoredColumn {
  static constexpr DType kDType = kType;

  RecordsView records;
  const Id* ids;
  const RowIndex* row_indices;
  std::uint32_t offset;
  InitialRule initial;

  __device__ const Stored<kType>* locate(std::size_t i) const {
    const RowIndex row_index = row_indices[i];
    if (row_index == kNoRowIndex) return nullptr;
    return reinterpret_cast<const Stored<kType>*>(records.record(row_index) + offset);
  }
  template <unsigned kWidth>
  __device__ Pack<Stored<kType>, kWidth> made_up(std::size_t i, unsigned column) const {
    return narrowed<kType>(initial_values<kWidth>(initial, ids[i], column));
  }
};

struct MatrixColumn : NumberedRows {
  static constexpr DType kDType = DType::float32;

  __device__ const float* locate(std::size_t i) const {
    return rows + std::size_t{numbers[i] - first_number} * dim;
  }
  template <unsigned kWidth>
  __device__ Pack<float, kWidth> made_up(std::size_t, unsigned) const {
    return {};
  }
};

// Calls use(i, numbers) for rows `first` and on, in order: kRowsAtOnce of them, or up to `end`.
template <unsigned kWidth, class Source, class Use>
__device__ void for_some_rows(const Source& source, std::size_t first, std::size_t end,
                              unsigned column, Use use) {
  constexpr DType kType = Source::kDType;
  const Stored<kType>* rows[kRowsAtOnce];
  bool all_stored = true;
#pragma unroll
  for (unsigned r = 0; r < kRowsAtOnce; ++r) {
    rows[r] = source.locate(first + r < end ? first + r : first);
    all_stored = all_stored && rows[r] != nullptr;
  }
  if (all_stored) {
    Pack<Stored<kType>, kWidth> packs[kRowsAtOnce];
#pragma unroll
    for (unsigned r = 0; r < kRowsAtOnce; ++r) packs[r] = load<kWidth>(rows[r] + column);
#pragma unroll
    for (unsigned r = 0; r < kRowsAtOnce; ++r) {
      if (first + r < end) use(first + r, widened<kType>(packs[r]));
    }
    return;
  }
  // One at a time, so that the generator's code and registers are there only once.
#pragma unroll 1
  for (std::size_t i = first; i < first + kRowsAtOnce && i < end; ++i) {
    const Stored<kType>* const row = source.locate(i);
    use(i, widened<kType>(row != nullptr ? load<kWidth>(row + column)
                                         : source.template made_up<kWidth>(i, column)));
  }
}

template <unsigned kWidth, class Source>
__global__ void gather_kernel(Source source, Teams teams, std::size_t count, unsigned width,
                              float* out) {
  const std::size_t first = teams.number() * kRowsAtOnce;
  if (first >= count) return;
  for (unsigned column = teams.lane() * kWidth; column < width; column += teams.size() * kWidth) {
    for_some_rows<kWidth>(source, first, count, column,
                          [&](std::size_t i, const Pack<float, kWidth>& numbers) {
                            store(numbers, out + i * width + column);
                          });
  }
}

template <unsigned kWidth, class Source>
__global__ void pool_kernel(Source source, Teams teams, const std::int64_t* offsets,
                            std::size_t bags, const float* weights, Combiner combiner,
                            unsigned width, float* out) {
  const std::size_t bag = teams.number();
  if (bag >= bags) return;
  const float divisor = bag_divisor(combiner, weights, offsets[bag], offsets[bag + 1]);
  const auto first = static_cast<std::size_t>(offsets[bag]);
  const auto end = divisor == 0 ? first : static_cast<std::size_t>(offsets[bag + 1]);
  for (unsigned column = teams.lane() * kWidth; column < width; column += teams.size() * kWidth) {
    Pack<float, kWidth> sum{};
    for (std::size_t next = first; next < end; next += kRowsAtOnce) {
      for_some_rows<kWidth>(
          source, next, end, column, [&](std::size_t i, const Pack<float, kWidth>& row) {
            const float weight = entry_weight(weights, static_cast<std::int64_t>(i));
            sum = make_pack<float, kWidth>(
                [&](unsigned k) { return sum.at[k] + weight * row.at[k]; });
          });
    }
    if (divisor != 0 && divisor != 1) {
      sum = make_pack<float, kWidth>([&](unsigned k) { return sum.at[k] / divisor; });
    }
    store(sum, out + bag * width + column);
  }
}

template <class Source>
void gather(cudaStream_t stream, const Source& source, std::size_t count, unsigned width,
            float* out) {
  with_packs(width, are_aligned(out), [&](auto pack, Teams teams) {
    launch(gather_kernel<decltype(pack)::value, Source>, stream,
           teams.threads_for((count + kRowsAtOnce - 1) / kRowsAtOnce), source, teams, count, width,
           out);
  });
}

template <class Source>
void pool(cudaStream_t stream, const Source& source, const BagLayout& bags, unsigned width,
          float* out) {
  const std::size_t count = bags.offsets.size() - 1;
  with_packs(width, are_aligned(out), [&](auto pack, Teams teams) {
    launch(pool_kernel<decltype(pack)::value, Source>, stream, teams.threads_for(count), source,
           teams, bags.offsets.data(), count, bags.weights, bags.combiner, width, out);
  });
}

template <DType kType>
StoredColumn<kType> column_of(const Found& found, std::uint32_t offset,
                              const InitialRule& initial) {
  return {found.records, found.ids, found.row_indices, offset, initial};
}

}  // namespace

void read_found(cudaStream_t stream, const Found& found, Columns<float> out) {
  const RowFormat& format = found.format;
  if (out.rows != nullptr) {
    with_dtype(format.dtype, [&](auto type) {
      gather(stream, column_of<decltype(type)::value>(found, 0, format.initial_row), found.count,
             format.dim, out.rows);
    });
  }
  for (std::uint32_t slot = 0; slot < format.slots; ++slot) {
    if (out.slots[slot] == nullptr) continue;
    const std::uint32_t offset = format.row_bytes + slot * format.slot_width * 4;
    gather(stream, column_of<DType::float32>(found, offset, format.initial_slots[slot]),
           found.count, format.slot_width, out.slots[slot]);
  }
}

void pool_found(cudaStream_t stream, const Found& found, const BagLayout& bags, float* out) {
  with_dtype(found.format.dtype, [&](auto type) {
    pool(stream, column_of<decltype(type)::value>(found, 0, found.format.initial_row), bags,
         found.format.dim, out);
  });
}

void expand_matrix(cudaStream_t stream, const NumberedRows& rows, std::size_t count, float* out) {
  gather(stream, MatrixColumn{rows}, count, rows.dim, out);
}

void pool_matrix(cudaStream_t stream, const NumberedRows& rows, const BagLayout& bags, float* out) {
  pool(stream, MatrixColumn{rows}, bags, rows.dim, out);
}

}  // namespace embank::gpu
