// Summing the gradients of duplicates, with no atomic on a float. Each call queues kernels; all
// arrays are on the GPU.
#pragma once

#include "gpu/kernels/duplicates.h"

namespace embank::gpu {

// What an entry adds to its id's sum.
struct alignas(16) Term {
  const float* grad;
  float share;
};

// terms[rank], for features that have been checked. Sets *flag if a bag's gradient is not finite.
void list_terms(cudaStream_t stream, const Features& features, const std::uint32_t* ranks,
                Term* terms, std::uint32_t* flag);

// The ranks and numbers of some neighbouring tables that have one dim.
struct Stretch {
  std::uint32_t first_rank = 0;
  std::uint32_t end_rank = 0;
  std::uint32_t first_number = 0;
  std::uint32_t end_number = 0;
  std::uint32_t dim = 0;
  bool aligned = true;  // Whether every gradient starts at a multiple of 16 bytes.
};

// A row of `sums` for each of the numbers. Sets *flag if one is not finite.
void sum_terms(cudaStream_t stream, const SortedEntries& sorted, const Term* terms,
               const Stretch& stretch, float* sums, std::uint32_t* flag, const Allocate& allocate);

}  // namespace embank::gpu
