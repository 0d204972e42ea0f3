#include "gpu/table_memory.h"

#include <array>
#include <bit>

#include "core/kernels/hash.h"
#include "gpu/kernels/index.h"

namespace embank::gpu {
namespace {

// The first segment of a level splits when they are all this full, and the last at the higher
// figure. So the index grows with the rows, and never all at once.
constexpr std::size_t kFirstSplitPercent = 55;
constexpr std::size_t kLastSplitPercent = 75;

std::size_t capacity_of(std::size_t segments, std::uint32_t bucket_bits) {
  const std::size_t whole = std::bit_floor(segments);
  const std::size_t percent =
      kFirstSplitPercent * whole + (kLastSplitPercent - kFirstSplitPercent) * (segments - whole);
  return (std::size_t{Bucket::kEntries} << bucket_bits) * percent / 100;
}

}  // namespace

void TableMemory::Directory::reserve(std::size_t count) {
  constexpr std::size_t kFewest = 32;
  const std::size_t room = std::bit_ceil(std::max(count, kFewest));
  if (pointers_ && pointers_->size() >= room * sizeof(void*)) return;
  parts_.reserve(room);
  const BufferPtr larger = gpu_.allocate(room * sizeof(void*));
  if (!parts_.empty()) {
    gpu_.queue().launch([to = larger->data(), from = pointers_->data(),
                         bytes = parts_.size() * sizeof(void*)](cudaStream_t stream) {
      check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
    });
  }
  pointers_ = larger;
}

void TableMemory::Directory::set(std::size_t i, BufferPtr part) {
  gpu_.queue().launch([at = pointers_->data<void*>() + i, value = part->data()](
                          cudaStream_t stream) { set_pointer(stream, at, value); });
  if (i == parts_.size()) parts_.emplace_back();
  parts_[i] = std::move(part);
}

TableMemory::TableMemory(Gpu& gpu, std::uint32_t record_bytes)
    : gpu_(gpu), record_bytes_(record_bytes), blocks_(gpu), segments_(gpu) {}

TableView TableMemory::view() const {
  TableView view;
  view.records = {blocks_.pointers<std::byte>(), block_bits_, record_bytes_,
                  rows_ ? rows_->data<std::uint32_t>() : nullptr};
  if (segments_.size() == 0) return view;
  const auto level = static_cast<std::uint32_t>(std::bit_width(segments_.size()) - 1);
  view.index = {segments_.pointers<Bucket>(), level,
                static_cast<std::uint32_t>(segments_.size()) - (1U << level), bucket_bits_,
                process_salt()};
  return view;
}

std::size_t TableMemory::index_capacity() const {
  return capacity_of(segments_.size(), bucket_bits_);
}

std::size_t TableMemory::block_bytes(std::uint32_t bits) const {
  return (record_bytes_ + RecordsView::kExtraBytes) << bits;
}

// Only the first block grows by doubling, which keeps small tables small.
std::uint32_t TableMemory::block_bits_for(std::size_t rows) const {
  std::uint32_t bits = std::max(block_bits_, 1U);  // Two rows keep a block's ids aligned.
  while (std::size_t{1} << bits < rows && block_bytes(bits + 1) <= gpu_.sizes().block_bytes) ++bits;
  return bits;
}

std::size_t TableMemory::bytes_to_grow(std::size_t rows) const {
  if (rows <= row_capacity()) return 0;
  const std::uint32_t bits = block_bits_for(rows);
  const std::size_t kept = bits == block_bits_ ? blocks_.size() : 0;
  return (((rows - 1) >> bits) + 1 - kept) * block_bytes(bits);
}

BufferPtr TableMemory::zeroed(std::size_t bytes) const {
  BufferPtr buffer = gpu_.allocate(bytes);
  gpu_.queue().launch([data = buffer->data(), bytes](cudaStream_t stream) {
    check(cudaMemsetAsync(data, 0, bytes, stream));
  });
  return buffer;
}

void TableMemory::grow(std::size_t rows) {
  if (!rows_) rows_ = zeroed(sizeof(std::uint32_t));
  const std::uint32_t bits = block_bits_for(rows);
  const std::size_t block_count = ((rows - 1) >> bits) + 1;
  const std::size_t kept = bits == block_bits_ ? blocks_.size() : 0;
  std::vector<BufferPtr> added;
  for (std::size_t i = kept; i < block_count; ++i)
    added.push_back(gpu_.allocate(block_bytes(bits)));
  blocks_.reserve(block_count);

  if (index_capacity() < rows && bucket_bits_ < gpu_.sizes().segment_bits) grow_only_segment(rows);
  while (index_capacity() < rows) split_segment();

  const std::size_t first_new = row_capacity();
  for (std::size_t i = 0; i < added.size(); ++i) {
    if (kept + i == 0) {
      replace_first_block(std::move(added[i]), bits);
    } else {
      blocks_.set(kept + i, std::move(added[i]));
    }
  }
  gpu_.queue().launch([records = view().records, first_new,
                       count = row_capacity() - first_new](cudaStream_t stream) {
    open_row_indices(stream, records, static_cast<RowIndex>(first_new), count);
  });
}

void TableMemory::replace_first_block(BufferPtr block, std::uint32_t bits) {
  if (blocks_.size() > 0) {
    const std::array<std::size_t, 4> items{record_bytes_, sizeof(Id), sizeof(RowIndex),
                                           sizeof(Generation)};
    gpu_.queue().launch([to = block->data(), from = blocks_[0]->data(), items, bits,
                         old_bits = block_bits_](cudaStream_t stream) {
      std::size_t before = 0;
      for (const std::size_t bytes : items) {
        check(cudaMemcpyAsync(to + (before << bits), from + (before << old_bits), bytes << old_bits,
                              cudaMemcpyDeviceToDevice, stream));
        before += bytes;
      }
    });
  }
  blocks_.set(0, std::move(block));
  block_bits_ = bits;
}

void TableMemory::grow_only_segment(std::size_t rows) {
  std::uint32_t bits = bucket_bits_;
  while (capacity_of(1, bits) < rows && bits < gpu_.sizes().segment_bits) ++bits;
  segments_.reserve(1);
  const BufferPtr old_segment = segments_.size() > 0 ? segments_[0] : nullptr;
  segments_.set(0, zeroed(sizeof(Bucket) << bits));
  bucket_bits_ = bits;
  if (old_segment) move_ids_of(old_segment);
}

void TableMemory::split_segment() {
  segments_.reserve(segments_.size() + 1);
  BufferPtr low = zeroed(sizeof(Bucket) << bucket_bits_);
  BufferPtr high = zeroed(sizeof(Bucket) << bucket_bits_);
  const std::uint32_t split = view().index.split;
  const BufferPtr old_segment = segments_[split];
  segments_.set(split, std::move(low));
  segments_.set(segments_.size(), std::move(high));
  move_ids_of(old_segment);
}

void TableMemory::move_ids_of(const BufferPtr& old_segment) const {
  const std::span<const Bucket> buckets(old_segment->data<Bucket>(),
                                        old_segment->size() / sizeof(Bucket));
  gpu_.queue().launch(
      [table = view(), buckets](cudaStream_t stream) { rehash(stream, table, buckets); });
}

}  // namespace embank::gpu
