// Reading, writing and updating records. Each call queues kernels; all arrays are on the GPU.
#pragma once

#include <cuda_runtime.h>

#include "core/kernels/matrix_kernels.h"
#include "core/kernels/row_kernels.h"
#include "gpu/kernels/table_view.h"

namespace embank::gpu {

// The host's format, padded so that 16 bytes can be loaded at once wherever `dim` allows it.
inline RowFormat padded(RowFormat format) {
  if (format.dim % 4 != 0) return format;
  const auto round_up = [](std::uint32_t bytes) { return (bytes + 15) / 16 * 16; };
  const std::uint32_t slot_bytes = format.record_bytes - format.row_bytes;
  format.row_bytes = round_up(format.row_bytes);
  format.record_bytes = round_up(format.row_bytes + slot_bytes);
  return format;
}

// Some records of a shard: ids[i] lies at row_indices[i], and belongs to row i of each matrix.
struct Found {
  RecordsView records;
  RowFormat format;
  const Id* ids = nullptr;
  const RowIndex* row_indices = nullptr;
  std::size_t count = 0;
};

// Fills the matrices that are given. kNoRowIndex reads as initial values.
void read_found(cudaStream_t stream, const Found& found, Columns<float> out);
void pool_found(cudaStream_t stream, const Found& found, const BagLayout& bags, float* out);

// What is not given takes initial values. kNoRowIndex is skipped. The rows must be distinct.
void write_found(cudaStream_t stream, const Found& found, Columns<const float> in);

// One optimizer step on distinct rows. `rates` is room for a number for each.
void update_found(cudaStream_t stream, const Found& found, const UpdateRule& rule,
                  const float* grads, float* rates);

// Entry i reads row numbers[i] - first_number.
struct NumberedRows {
  const float* rows = nullptr;
  const std::uint32_t* numbers = nullptr;
  std::uint32_t first_number = 0;
  std::uint32_t dim = 0;
};

// As expand_rows and pool_rows in core/kernels/matrix_kernels.h.
void expand_matrix(cudaStream_t stream, const NumberedRows& rows, std::size_t count, float* out);
void pool_matrix(cudaStream_t stream, const NumberedRows& rows, const BagLayout& bags, float* out);

}  // namespace embank::gpu
