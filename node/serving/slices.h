// How a follower's background work uses the row stores that it serves from.
#pragma once

#include "storage/rows/id_index.h"
#include "storage/rows/row_store.h"

namespace embank {

// As many as take some tens of microseconds.
inline std::size_t rows_per_slice(std::uint32_t dim) {
  constexpr std::size_t kSliceBytes = std::size_t{64} << 10;
  return std::clamp<std::size_t>(kSliceBytes / (dim * sizeof(float)), 1, IdIndex::kMaxBatch);
}

template <class Visit>
void for_each_slice(Selection batch, std::size_t most, Visit visit) {
  for (std::size_t first = 0; first < batch.size(); first += most) {
    visit(batch.slice(first, std::min(most, batch.size() - first)));
  }
}

// Some ids of a batch.
struct Picks {
  std::vector<Id> ids;
  std::vector<std::uint32_t> positions;

  void add(Selection batch, std::size_t i) {
    ids.push_back(batch.ids[i]);
    positions.push_back(static_cast<std::uint32_t>(batch.position(i)));
  }
  Selection selection() const { return {ids, positions.data()}; }
};

}  // namespace embank
