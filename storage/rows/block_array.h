#pragma once

#include <cstdint>
#include <vector>

#include "base/pages.h"

namespace embank {

// Fixed-size items in blocks of 8 to 16 MiB, so that growth never copies a table or doubles its
// memory. Only the first block grows by doubling, which keeps small tables small.
class BlockArray {
 public:
  // A `packed` first block shares a huge page while it is small, as in Pages::packed. It then takes
  // all its memory at once, but a visit to an item seldom misses the TLB.
  enum class FirstBlock : std::uint8_t { sparing, packed };
  explicit BlockArray(std::size_t item_bytes, FirstBlock first = FirstBlock::sparing);

  // May move the items of the first block. Throws std::bad_alloc.
  void reserve(std::size_t items, std::size_t items_in_use);

  // The memory that so many items take. A huge page is taken whole.
  std::size_t bytes_for(std::size_t items) const;

  // Gives back the memory of the items before `index`, a huge page at a time. They must not be
  // used again, and the array must not grow.
  void release_before(std::size_t index);

  std::byte* at(std::size_t index) const {
    return blocks_[index >> block_shift_].data() + (index & block_mask_) * item_bytes_;
  }

 private:
  std::size_t item_bytes_;
  bool is_packed_;
  unsigned block_shift_;
  std::size_t block_mask_;
  std::size_t capacity_ = 0;
  std::size_t released_blocks_ = 0;
  std::size_t released_bytes_ = 0;  // Of the first block that is left.
  std::vector<Pages> blocks_;
};

}  // namespace embank
