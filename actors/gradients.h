#pragma once

#include <vector>

#include "actors/tasks.h"

namespace embank {

// The same gradients with no id twice. Duplicates are summed in the order given. If there are none,
// nothing is copied.
std::vector<Piece> merge_duplicates(std::vector<Piece> pieces, std::size_t dim,
                                    bool with_counts = false);

}  // namespace embank
