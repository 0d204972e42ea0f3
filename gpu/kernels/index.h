// The index, and the handing out of places. Each call queues a kernel; all arrays are on the GPU.
#pragma once

#include <cuda_runtime.h>

#include <span>

#include "gpu/kernels/table_view.h"

namespace embank::gpu {

// kNoPlace for an id that is not stored.
void find_places(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                 Place* places);

void mark_present(cudaStream_t stream, std::span<const Place> places, std::uint8_t* present);

// After find_places on distinct ids: gives each absent one a place. `new_places` gets those, and
// kNoPlace for the others. There must be room.
void add_absent(cudaStream_t stream, const TableView& table, std::span<const Id> ids, Place* places,
                Place* new_places);

// After find_places on distinct ids.
void remove_present(cudaStream_t stream, const TableView& table, std::span<const Id> ids,
                    const Place* places);

// Enters the ids of a segment that the index no longer has.
void rehash(cudaStream_t stream, const TableView& table, std::span<const Bucket> old_segment);

// Marks new places as free.
void open_places(cudaStream_t stream, const RecordsView& records, Place first, std::size_t count);

// For each of `count` places: the place and its id, or kNoPlace unless it has a wanted row.
void list_places(cudaStream_t stream, const RecordsView& records, Place first, std::size_t count,
                 Generations wanted, Place* places, Id* ids);

// Turns those before `first`, or of other generations, into kNoPlace.
void narrow_places(cudaStream_t stream, const RecordsView& records, Place first, Generations wanted,
                   std::span<Place> places);

// *host_word = stamp << 32 | the rows stored
void report_rows(cudaStream_t stream, const RecordsView& records, std::uint32_t stamp,
                 std::uint64_t* host_word);

void set_pointer(cudaStream_t stream, void** at, void* value);

}  // namespace embank::gpu
