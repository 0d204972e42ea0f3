#include "gpu/gpu.h"

#include "core/model/errors.h"

namespace embank::gpu {

// A pool counts what is in use against this too, and with less would remap memory in every step.
constexpr std::uint64_t kKeptScratchBytes = UINT64_MAX;
constexpr std::size_t kWordsPerSlab = 4096;

Gpu::Gpu(Device device, const Sizes& sizes)
    : device_(device),
      sizes_(sizes),
      tables_(device, 0),
      scratch_(device, kKeptScratchBytes),
      queue_(device, tables_, sizes.trip_bytes) {
  const CurrentDevice current(device);
  handover_ = make_event();
  const std::size_t column = aligned(sizes.piece_ids * sizeof(RowIndex));
  workspace_memory_ = allocate(3 * column + sizes.trip_bytes);
  std::byte* const base = workspace_memory_->data();
  workspace_ = {reinterpret_cast<RowIndex*>(base), reinterpret_cast<RowIndex*>(base + column),
                reinterpret_cast<float*>(base + 2 * column), base + 3 * column};
}

BufferPtr Gpu::allocate(std::size_t bytes) {
  BufferPtr buffer = tables_.allocate(bytes, queue_.stream());
  Buffer* const raw = buffer.get();
  return {raw, [this, buffer = std::move(buffer)](Buffer*) mutable {
            queue_.launch([last = std::move(buffer)](cudaStream_t) {});
          }};
}

BufferPtr Gpu::allocate_scratch(std::size_t bytes, DeviceStream stream) const {
  BufferPtr buffer;
  if (!failure_of([&] { buffer = scratch_.allocate(bytes, stream); })) return buffer;
  try {
    trim();
    return scratch_.allocate(bytes, stream);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::out_of_capacity) throw;
    throw Error(error.kind(), concat("the memory of ", device_name(device_), " is full: this call ",
                                     "needs ", format_bytes(bytes), " more while it runs"));
  }
}

void Gpu::trim() const {
  tables_.trim();
  scratch_.trim();
}

std::size_t Gpu::free_bytes() const {
  const CurrentDevice current(device_);
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total));
  return free;
}

void Gpu::hand_over_to(DeviceStream stream) const {
  check(cudaEventRecord(handover_.get(), cuda_stream(queue_.stream())));
  const CurrentDevice current(stream.device);  // Each GPU has a default stream of its own.
  check(cudaStreamWaitEvent(cuda_stream(stream), handover_.get(), 0));
}

std::uint64_t* Gpu::take_host_word() {
  const std::lock_guard lock(words_mutex_);
  if (idle_words_.empty()) {
    const CurrentDevice current(device_);
    idle_words_.reserve((slabs_.size() + 1) * kWordsPerSlab);
    slabs_.push_back(make_pinned(kWordsPerSlab * sizeof(std::uint64_t)));
    auto* const words = reinterpret_cast<std::uint64_t*>(slabs_.back().get());
    for (std::size_t i = 0; i < kWordsPerSlab; ++i) idle_words_.push_back(words + i);
  }
  std::uint64_t* const word = idle_words_.back();
  idle_words_.pop_back();
  *word = 0;
  return word;
}

void Gpu::give_back(std::uint64_t* word) {
  const std::lock_guard lock(words_mutex_);
  idle_words_.push_back(word);
}

}  // namespace embank::gpu
