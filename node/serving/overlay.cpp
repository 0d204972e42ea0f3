#include "node/serving/overlay.h"

namespace embank {

void Overlay::set(Selection batch, const float* rows) {
  rows_->reserve(batch.size());
  rows_->assign(batch, {rows});
}

void Overlay::remove(std::span<const Id> ids) {
  removed_index_.reserve(removed_.size() + ids.size());
  removed_.insert(removed_.end(), ids.begin(), ids.end());
  for (const Id id : ids) removed_index_.insert(id, 0);
}

template <class Visit>
void Overlay::for_each_hit(Selection batch, Visit visit) const {
  for_each_slice(batch, IdIndex::kMaxBatch, [&](Selection slice) {
    std::array<std::uint8_t, IdIndex::kMaxBatch> stored;
    std::array<RowIndex, IdIndex::kMaxBatch> removed;
    rows_->contains({Selection{slice.ids}}, stored.data());
    removed_index_.find(slice.ids, removed.data());
    for (std::size_t i = 0; i < slice.size(); ++i) {
      if (stored[i] != 0 || removed[i] != kNoRowIndex) visit(slice, i, stored[i]);
    }
  });
}

// A removed id is not in `rows_`, so it reads as its initial row there.
void Overlay::patch_rows(Selection batch, float* rows) const {
  Picks hits;
  for_each_hit(batch, [&](Selection slice, std::size_t i, std::uint8_t) { hits.add(slice, i); });
  rows_->read({hits.selection()}, {rows});
}

void Overlay::patch_presence(Selection batch, std::uint8_t* present) const {
  for_each_hit(batch, [&](Selection slice, std::size_t i, std::uint8_t is_stored) {
    present[slice.position(i)] = is_stored;
  });
}

void Overlay::fold_into(RowStore& beneath, FairMutex& reads, Progress& progress) const {
  // Removals come first, so that new rows reuse the freed row indices.
  for_each_slice({removed_}, IdIndex::kMaxBatch, [&](Selection slice) {
    progress.advance(0);
    const std::lock_guard lock(reads);
    beneath.remove(slice.ids);
    finish_work(beneath);
  });
  const std::size_t most = rows_per_slice(dim_);
  std::vector<Id> ids(most);
  std::vector<float> rows(most * dim_);
  for (std::size_t first = 0, end = rows_->row_index_end(); first < end; first += most) {
    progress.advance(0);
    const std::lock_guard lock(reads);
    beneath.assign({scan_now(*rows_, first, most, {ids.data(), {rows.data()}})}, {rows.data()});
    finish_work(beneath);
  }
}

}  // namespace embank
