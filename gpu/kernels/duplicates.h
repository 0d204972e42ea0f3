// Finding the duplicates among a call's entries. Each call queues kernels; all arrays are on the
// GPU.
#pragma once

#include "gpu/kernels/device_wide.h"
#include "gpu/kernels/feature_view.h"

namespace embank::gpu {

// Sets *flag for bad offsets or weights, or an id outside a vocabulary.
void check_features(cudaStream_t stream, const Features& features, std::uint32_t* flag);

// The entries, sorted so that those of one id of one table are together and in their own order.
// Such a stretch has a number. Numbers rise with the owner.
struct SortedEntries {
  std::uint32_t* numbers = nullptr;  // Of each entry.
  std::uint32_t* ranks = nullptr;    // Where each entry lies in the sorted order.
  std::uint32_t* counted = nullptr;  // For each rank: its number + 1.
  std::uint32_t* starts = nullptr;   // For each number: its first rank. One more marks the end.
};

// There must be at least one entry. `ids` gets the id of each number. `owner_ends` must be zeroed,
// and gets the end of each owner's numbers, if it has any.
SortedEntries sort_entries(cudaStream_t stream, const Features& features, std::size_t entries,
                           std::size_t owners, bool sharded, Id* ids, std::uint32_t* owner_ends,
                           const Allocate& allocate);

}  // namespace embank::gpu
