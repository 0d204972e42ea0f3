// The index, and the handing out of places. Each call queues a kernel; all arrays are on the GPU.
#pragma once

#include <cuda_runtime.h>

#include <span>

#include "gpu/kernels/table_view.h"

namespace embank::gpu {

// kNoRowIndex for an id that is not stored.
void find_row_indices(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                      RowIndex* row_indices);

void mark_present(cudaStream_t stream, std::span<const RowIndex> row_indices,
                  std::uint8_t* present);

// After find_row_indices on distinct ids: gives each absent one a place. `new_row_indices` gets
// those, and kNoRowIndex for the others. There must be room.
void add_absent(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                RowIndex* row_indices, RowIndex* new_row_indices);

// After find_row_indices on distinct ids.
void remove_present(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                    const RowIndex* row_indices);

// Enters the ids of a segment that the index no longer has.
void rehash(cudaStream_t stream, const TableView& table, std::span<const Bucket> old_segment);

// Marks new places as free.
void open_row_indices(cudaStream_t stream, const RecordsView& records, RowIndex first,
                      std::size_t count);

// For each of `count` places: the place and its id, or kNoRowIndex unless it has a wanted row.
void list_row_indices(cudaStream_t stream, const RecordsView& records, RowIndex first,
                      std::size_t count, Generations wanted, RowIndex* row_indices, Id* ids);

// Turns those before `first`, or of other generations, into kNoRowIndex.
void narrow_row_indices(cudaStream_t stream, const RecordsView& records, RowIndex first,
                        Generations wanted, std::span<RowIndex> row_indices);

// *host_word = stamp << 32 | the rows stored
void report_rows(cudaStream_t stream, const RecordsView& records, std::uint32_t stamp,
                 std::uint64_t* host_word);

void set_pointer(cudaStream_t stream, void** at, void* value);

}  // namespace embank::gpu
