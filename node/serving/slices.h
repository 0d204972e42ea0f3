// How a follower's background work uses the row stores that it serves from.
#pragma once

#include <mutex>

#include "storage/rows/id_index.h"
#include "storage/rows/row_store.h"

namespace embank {

// A thread that unlocks it and locks it again comes after the one that was waiting. So work that is
// done in slices holds up a read for one slice at most.
class FairMutex {
 public:
  void lock() {
    const std::lock_guard next(turnstile_);
    mutex_.lock();
  }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex turnstile_;
  std::mutex mutex_;
};

// The rows that background work handles while it holds the lock: some tens of microseconds' worth.
inline std::size_t rows_per_slice(std::uint32_t dim) {
  constexpr std::size_t kSliceBytes = std::size_t{64} << 10;
  return std::clamp<std::size_t>(kSliceBytes / (dim * sizeof(float)), 1, IdIndex::kMaxBatch);
}

// The host memory that the store would take for that many more rows.
inline std::uint64_t bytes_to_add(const RowStore& store, std::size_t rows) {
  return store.footprint({rows}).held - store.footprint({}).held;
}

// Ids picked from a batch, with their positions in it.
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
