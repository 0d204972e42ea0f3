#pragma once

#include <vector>

#include "actors/shard/tasks.h"
#include "core/kernels/distinct.h"

namespace embank {

// How often each of the pieces' distinct ids was pushed in all.
Array<const std::uint32_t> sum_counts(const std::vector<Piece>& pieces, const Distinct& distinct);

Distinct distinct_ids(const std::vector<Piece>& pieces);

// Sums the gradients of duplicate ids, in the order given. If there are none, nothing is copied.
std::vector<Piece> merge_duplicates(std::vector<Piece> pieces, std::size_t dim,
                                    bool with_counts = false);

}  // namespace embank
