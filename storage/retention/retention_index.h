#pragma once

#include <algorithm>

#include "core/kernels/selection.h"
#include "core/model/errors.h"
#include "storage/rows/block_array.h"
#include "storage/rows/id_index.h"
#include "storage/rows/row_index_pool.h"
#include "storage/rows/row_store.h"

namespace embank {

// An entry for each id that has a row or is pending. An entry keeps its index until it is erased.
class RetentionIndex {
 public:
  struct Entry {
    enum class Kind : std::uint32_t { free, pending, row };

    Id id;
    std::uint64_t step;  // The clock at a row's last change, or at a pending id's first.
    // A pending id's count. For a row, its index in the wrapped store, or kNoRowIndex if not known.
    std::uint32_t number;
    Kind kind : 2;
    std::uint32_t revision : 29;    // Changes whenever the entry's QueueItem becomes stale.
    std::uint32_t is_on_wheel : 1;  // Outlives the entry: the wheel lists indices, not ids.
    Generation changed;
    Generation born;

    bool is_row() const { return kind == Kind::row; }
    bool is_free() const { return kind == Kind::free; }

    // A count of 0 stands for a row.
    void set(std::uint64_t clock, std::uint32_t count, Generation generation) {
      step = clock;
      number = count > 0 ? count : kNoRowIndex;
      kind = count > 0 ? Kind::pending : Kind::row;
      changed = generation;
    }
  };
  static_assert(sizeof(Entry) == 32);

  // An entry's item in a queue. When the entry changes, the item stays, and is skipped later.
  struct QueueItem {
    RowIndex row_index = kNoRowIndex;
    std::uint32_t revision = 0;
  };

  std::size_t size() const { return index_.size(); }
  std::size_t row_index_end() const { return pool_.end(); }
  std::size_t bytes() const { return row_index_end() * sizeof(Entry) + index_.bytes(); }

  // The memory with that many more entries, counting their room in an expiry wheel.
  Footprint footprint(std::size_t more) const {
    constexpr std::size_t kSmallParts = IdIndex::kMostBytesPerId + 2 * sizeof(RowIndex);
    const std::size_t most = std::max(size() + more, row_index_end());
    return {(size() + more) * (sizeof(Entry) + kSmallParts),
            entries_.bytes_for(most) + most * kSmallParts};
  }

  Entry& operator[](std::size_t row_index) const {
    return *reinterpret_cast<Entry*>(entries_.at(row_index));
  }
  // Inlined by force: GCC removes a call to a function that only prefetches.
  [[gnu::always_inline]] void prefetch(RowIndex row_index) const {
    __builtin_prefetch(entries_.at(row_index));
  }
  RowIndex find(Id id) const { return index_.find(id); }
  bool is_current(QueueItem item) const {
    return (*this)[item.row_index].revision == item.revision;
  }

  // Calls visit(i, the index of ids[i] or kNoRowIndex). Ids are looked up in batches, so an index
  // may not reflect what the visits to earlier ids did.
  template <class Visit>
  void for_each(std::span<const Id> ids, Visit visit) const {
    std::array<RowIndex, IdIndex::kMaxBatch> row_indices;
    for (std::size_t first = 0; first < ids.size(); first += IdIndex::kMaxBatch) {
      const std::size_t count = std::min(IdIndex::kMaxBatch, ids.size() - first);
      index_.find(ids.subspan(first, count), row_indices.data());
      // Without a branch on whether each id is there, since a wrong guess would stall the rest.
      if (const auto end = static_cast<RowIndex>(row_index_end()); end > 0) {
        for (std::size_t i = 0; i < count; ++i) prefetch(std::min(row_indices[i], end - 1));
      }
      for (std::size_t i = 0; i < count; ++i) visit(first + i, row_indices[i]);
    }
  }

  // Throws Error or std::bad_alloc, and then nothing has changed.
  void reserve(std::size_t more) {
    if (size() + more > kNoRowIndex) throw shard_is_full();
    entries_.reserve(size() + more, row_index_end());
    pool_.reserve(size() + more);
    index_.reserve(size() + more);
  }

  // The caller must set() the entry.
  RowIndex add(Id id, Generation generation) {
    const RowIndex row_index = pool_.take();
    Entry& entry = (*this)[row_index];
    if (const RowIndex soon = pool_.upcoming(); soon != kNoRowIndex) prefetch(soon);
    entry.id = id;
    entry.born = generation;
    index_.insert(id, row_index);
    return row_index;
  }

  void erase(RowIndex row_index) {
    Entry& entry = (*this)[row_index];
    index_.erase(entry.id);
    pool_.give_back(row_index);
    entry.kind = Entry::Kind::free;
    ++entry.revision;
  }

 private:
  IdIndex index_;
  BlockArray entries_{sizeof(Entry), BlockArray::FirstBlock::packed};  // They start as zeros.
  RowIndexPool pool_;
};

}  // namespace embank
