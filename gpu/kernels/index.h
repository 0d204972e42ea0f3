// The index, and the handing out of row indices. Each call queues a kernel on arrays on the GPU.
#pragma once

#include <cuda_runtime.h>

#include <span>

#include "gpu/kernels/table_view.h"

namespace embank::gpu {

// Gives kNoRowIndex for an id that is not stored.
void find_row_indices(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                      RowIndex* row_indices);

void mark_present(cudaStream_t stream, std::span<const RowIndex> row_indices,
                  std::uint8_t* present);

// After find_row_indices on distinct ids: gives each absent one a row index. `new_row_indices` gets
// those, and kNoRowIndex for the others. There must be room.
void add_absent(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                RowIndex* row_indices, RowIndex* new_row_indices);

// After find_row_indices on distinct ids.
void remove_present(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                    const RowIndex* row_indices);

// Enters the ids of a segment that was taken out of the index.
void rehash(cudaStream_t stream, const TableView& table, std::span<const Bucket> old_segment);

// Marks new row indices as free.
void open_row_indices(cudaStream_t stream, const RecordsView& records, RowIndex first,
                      std::size_t count);

// Lists `count` row indices with their ids, giving kNoRowIndex where there is no wanted row.
void list_row_indices(cudaStream_t stream, const RecordsView& records, RowIndex first,
                      std::size_t count, Generations wanted, RowIndex* row_indices, Id* ids);

// Turns row indices before `first`, or of other generations, into kNoRowIndex.
void narrow_row_indices(cudaStream_t stream, const RecordsView& records, RowIndex first,
                        Generations wanted, std::span<RowIndex> row_indices);

// *host_word = stamp << 32 | the rows stored
void report_rows(cudaStream_t stream, const RecordsView& records, std::uint32_t stamp,
                 std::uint64_t* host_word);

void set_pointer(cudaStream_t stream, void** at, void* value);

}  // namespace embank::gpu
