#pragma once

#include "core/model/row_index.h"
#include "storage/rows/block_array.h"

namespace embank {

// Hands out a shard's row indices. Freed ones are taken before unused ones.
class RowIndexPool {
 public:
  // Every index that was ever taken is below this.
  std::size_t end() const { return end_; }

  // Makes room for that many indices, so that give_back() cannot fail. Throws std::bad_alloc.
  void reserve(std::size_t count) { free_.reserve(count, free_count_); }

  RowIndex take() {
    return free_count_ > 0 ? free_at(--free_count_) : static_cast<RowIndex>(end_++);
  }
  void give_back(RowIndex row_index) { free_at(free_count_++) = row_index; }

  // An index that will be taken soon, for prefetching, or kNoRowIndex.
  RowIndex upcoming() const {
    return free_count_ >= kAhead ? free_at(free_count_ - kAhead) : kNoRowIndex;
  }

 private:
  static constexpr std::size_t kAhead = 8;

  RowIndex& free_at(std::size_t i) const { return *reinterpret_cast<RowIndex*>(free_.at(i)); }

  BlockArray free_{sizeof(RowIndex)};
  std::size_t free_count_ = 0;
  std::size_t end_ = 0;
};

}  // namespace embank
