// Brings a batch to a shard's kernels, wherever it lies: on the host, on this GPU or on another.
#pragma once

#include <array>

#include "gpu/gpu.h"

namespace embank::gpu {

// Rows, and then slots. Those that a call does not have are null.
using Pointers = std::array<std::byte*, 1 + kMaxSlots>;

struct Matrices {
  enum class Way : std::uint8_t { in, out };

  Way way = Way::in;
  Pointers data{};
  std::array<std::size_t, 1 + kMaxSlots> row_bytes{};

  template <class T>
  static Matrices of(const Columns<T>& columns, const RowFormat& format) {
    Matrices matrices{std::is_const_v<T> ? Way::in : Way::out};
    for (std::size_t i = 0; i <= format.slots; ++i) {
      T* const numbers = i == 0 ? columns.rows : columns.slots.at(i - 1);
      matrices.data.at(i) = reinterpret_cast<std::byte*>(const_cast<float*>(numbers));
      matrices.row_bytes.at(i) = sizeof(float) * (i == 0 ? format.dim : format.slot_width);
    }
    return matrices;
  }

  // The most rows that fit one trip, with `extra` bytes for each in up to two arrays more.
  std::size_t rows_per_trip(const Sizes& sizes, std::size_t extra) const;
  // The matrices of `count` rows, laid out one after the other.
  std::size_t packed_bytes(std::size_t count) const;
  Pointers packed_at(std::byte* start, std::size_t count) const;

  // Calls visit(i) for each matrix that is there.
  template <class Visit>
  void for_each(Visit visit) const {
    for (std::size_t i = 0; i < data.size(); ++i) {
      if (data[i] != nullptr) visit(i);
    }
  }
};

template <class T>
Columns<T> as_columns(const Pointers& pointers) {
  const auto numbers = [&](std::size_t i) { return reinterpret_cast<T*>(pointers[i]); };
  return {numbers(0), {numbers(1), numbers(2), numbers(3)}};
}

// Gets at most piece_ids ids and their rows of the matrices, all in this GPU's memory.
using Kernels = std::function<void(cudaStream_t, std::span<const Id>, const Pointers&)>;

// Queues `kernels` for each piece of the batch, in order, with the copies that this takes.
void for_each_piece(Gpu& gpu, const Batch& batch, const Matrices& matrices, Kernels kernels);

// Queues `launch` for a batch that lies on a GPU, in step with the stream that the batch names.
void launch_on_batch(Gpu& gpu, const Batch& batch, WorkQueue::Launch launch);

}  // namespace embank::gpu
