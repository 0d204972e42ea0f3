#pragma once

#include "gpu/gpu.h"
#include "gpu/kernels/table_view.h"

namespace embank::gpu {

// Owns a shard's index and records on a GPU, and grows them a segment or a block at a time, by
// queued work. Used by one thread at a time.
class TableMemory {
 public:
  TableMemory(Gpu& gpu, std::uint32_t record_bytes);

  // For work that is queued before the next grow().
  TableView view() const;

  std::size_t row_capacity() const { return blocks_.size() << block_bits_; }
  std::size_t index_bytes() const { return (segments_.size() * sizeof(Bucket)) << bucket_bits_; }

  bool has_room(std::size_t rows) const {
    return rows <= std::min(row_capacity(), index_capacity());
  }

  // The device memory that grow() would take for records.
  std::size_t bytes_to_grow(std::size_t rows) const;

  // Throws out_of_capacity, and then every row is still there, and no block has been kept.
  void grow(std::size_t rows);

 private:
  // Parts of device memory, and an array of pointers to them on the GPU.
  class Directory {
   public:
    explicit Directory(Gpu& gpu) : gpu_(gpu) {}

    std::size_t size() const { return parts_.size(); }
    const BufferPtr& operator[](std::size_t i) const { return parts_[i]; }
    template <class T>
    T* const* pointers() const {
      return pointers_ ? pointers_->data<T*>() : nullptr;
    }

    void reserve(std::size_t count);
    // `i` is at most size(), and there must be room.
    void set(std::size_t i, BufferPtr part);

   private:
    Gpu& gpu_;
    std::vector<BufferPtr> parts_;
    BufferPtr pointers_;
  };

  std::size_t index_capacity() const;
  std::size_t block_bytes(std::uint32_t bits) const;
  std::uint32_t block_bits_for(std::size_t rows) const;
  BufferPtr zeroed(std::size_t bytes) const;
  void grow_only_segment(std::size_t rows);
  void split_segment();
  void move_ids_of(const BufferPtr& old_segment) const;
  void replace_first_block(BufferPtr block, std::uint32_t bits);

  Gpu& gpu_;
  std::uint32_t record_bytes_;
  BufferPtr rows_;
  Directory blocks_;
  std::uint32_t block_bits_ = 0;
  Directory segments_;
  std::uint32_t bucket_bits_ = 0;
};

}  // namespace embank::gpu
