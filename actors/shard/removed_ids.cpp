#include "actors/shard/removed_ids.h"

#include <utility>

#include "storage/retention/retention.h"

namespace embank {

constexpr std::size_t kIdsPerChunk = 4096;

// The ids are copied, so that the list does not keep a whole message alive.
void RemovedIds::add(std::span<const Id> ids) {
  if (recent_.covers_all) return;
  recent_.size += ids.size();
  while (!ids.empty()) {
    const auto some = ids.first(std::min(ids.size(), kIdsPerChunk - open_chunk_.size()));
    open_chunk_.insert(open_chunk_.end(), some.begin(), some.end());
    ids = ids.subspan(some.size());
    if (open_chunk_.size() == kIdsPerChunk) close_chunk();
  }
}

void RemovedIds::close_chunk() {
  if (open_chunk_.empty()) return;
  recent_.chunks.push_back(Array<const Id>::copy_of(open_chunk_));
  open_chunk_ = std::vector<Id>();
}

void RemovedIds::keep_bounded(RowStore& rows, std::size_t coming) {
  const std::size_t size = recent_.size + coming;
  if (recent_.covers_all || size <= kIdsPerChunk || size - kIdsPerChunk <= rows.row_index_end())
    return;
  constexpr std::size_t kRowsAtOnce = std::size_t{1} << 16;
  const auto ids = Array<Id>::uninitialized(kRowsAtOnce);
  for (std::size_t first = 0; first < rows.row_index_end(); first += kRowsAtOnce) {
    Ages ages;  // Its clock is 0, so rows that have expired are found too.
    add(scan_now(rows, first, kRowsAtOnce, {.ids = ids.data(), .ages = &ages}));
    add(ages.pending.ids);
  }
  recent_.covers_all = true;
}

void RemovedIds::mark() {
  settle(false);
  close_chunk();
  marked_ = std::exchange(recent_, {});
}

void RemovedIds::settle(bool published) {
  List earlier = std::exchange(marked_, {});
  if (published) return;
  if (earlier.covers_all) {
    recent_ = std::move(earlier);
    open_chunk_.clear();
    return;
  }
  recent_.chunks.insert(recent_.chunks.end(), earlier.chunks.begin(), earlier.chunks.end());
  recent_.size += earlier.size;
}

}  // namespace embank
