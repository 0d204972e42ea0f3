// The CPU's loops over stored records, in the widest SIMD that the machine has. Every instruction
// set gives the same bits.
//
// records[i] belongs to batch.ids[i], and to row batch.position(i) of the matrices.
#pragma once

#include <array>

#include "core/kernels/row_format.h"
#include "core/kernels/selection.h"
#include "core/kernels/update_rule.h"

namespace embank {

// A matrix of rows, and one for each slot. Any of them may be null.
template <class T>
struct Columns {
  T* rows = nullptr;
  std::array<T*, kMaxSlots> slots{};
  Writes writes = Writes::cached;
};

// Copies records into the matrices that are given. A null record reads as initial values.
void read_records(const RowFormat& format, const std::byte* const* records, Selection batch,
                  Columns<float> out);

// Overwrites records, in order. What is not given takes initial values.
void write_records(const RowFormat& format, std::byte* const* records, Selection batch,
                   Columns<const float> in);

// One optimizer step, in one pass over each row and its slots. The records must be distinct.
void update_records(const RowFormat& format, const UpdateRule& rule, std::byte* const* records,
                    Selection batch, const float* grads);

// One optimizer step on `width` float32 numbers, whose slots lie `slot_stride` numbers apart.
void update_numbers(const UpdateRule& rule, float* weights, float* slots, std::size_t slot_stride,
                    const float* grads, std::size_t width);

// To and from a 16-bit dtype. A number that came from one goes back to the same bits.
void narrow_numbers(DType dtype, std::span<const float> in, std::uint16_t* out);
void widen_numbers(DType dtype, std::span<const std::uint16_t> in, float* out);

void fill_initial(const InitialRule& rule, Id id, float* out, std::size_t width);

}  // namespace embank
