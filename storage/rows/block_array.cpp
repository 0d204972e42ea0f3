#include "storage/rows/block_array.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace embank {

constexpr std::size_t kLargestBlock = std::size_t{16} << 20;

BlockArray::BlockArray(std::size_t item_bytes, FirstBlock first)
    : item_bytes_(item_bytes),
      is_packed_(first == FirstBlock::packed),
      block_shift_(std::countr_zero(std::bit_floor(kLargestBlock / item_bytes))),
      block_mask_((std::size_t{1} << block_shift_) - 1) {}

std::size_t BlockArray::bytes_for(std::size_t items) const {
  const std::size_t block_items =
      std::min(std::max(capacity_, std::bit_ceil(items)), block_mask_ + 1);
  const std::size_t in_last = (items & block_mask_) * item_bytes_;
  const std::size_t block_bytes = block_items * item_bytes_;
  if (is_packed_ && block_bytes < kHugePage && items > 0) return block_bytes;
  const std::size_t rounded =
      block_bytes < kHugePage
          ? in_last
          : std::min((in_last + kHugePage - 1) / kHugePage * kHugePage, block_bytes);
  return items * item_bytes_ - in_last + rounded;
}

void BlockArray::reserve(std::size_t items, std::size_t items_in_use) {
  const std::size_t block_items = block_mask_ + 1;
  while (capacity_ < items) {
    const std::size_t size = std::min(std::bit_ceil(items), block_items);
    Pages block = is_packed_ ? Pages::packed(size * item_bytes_, Pages::Children::lack)
                             : Pages(size * item_bytes_);
    block.hide_from_children();
    if (capacity_ > 0 && capacity_ < block_items) {
      std::memcpy(block.data(), blocks_[0].data(), items_in_use * item_bytes_);
      blocks_[0] = std::move(block);
      capacity_ = size;
    } else {
      blocks_.push_back(std::move(block));
      capacity_ += size;
    }
  }
}

void BlockArray::release_before(std::size_t index) {
  for (; released_blocks_ < index >> block_shift_; ++released_blocks_) {
    blocks_[released_blocks_] = Pages();
    released_bytes_ = 0;
  }
  const std::size_t bytes = (index & block_mask_) * item_bytes_ / kHugePage * kHugePage;
  if (bytes <= released_bytes_) return;
  blocks_[released_blocks_].release(released_bytes_, bytes - released_bytes_);
  released_bytes_ = bytes;
}

}  // namespace embank
