#pragma once

#include <atomic>

#include "core/model/row_index.h"
#include "gpu/sizes.h"
#include "gpu/work_queue.h"

namespace embank::gpu {

// What the shards on one GPU share. It must outlive them. Safe for many threads.
class Gpu {
 public:
  explicit Gpu(Device device, const Sizes& sizes = {});
  ~Gpu();

  Device device() const { return device_; }
  const Sizes& sizes() const { return sizes_; }
  WorkQueue& queue() { return queue_; }

  // Memory for work on the queue. It is freed after the work that is queued when it is released.
  BufferPtr allocate(std::size_t bytes);
  // Memory for the arrays of one call. It is kept for later calls, until trim().
  BufferPtr allocate_scratch(std::size_t bytes, DeviceStream stream) const;
  // Gives idle memory back.
  void trim() const;
  std::size_t free_bytes() const;

  // Lets that GPU's shards copy this one's scratch arrays directly.
  void set_link(Device peer, bool open) const { scratch_.set_link(peer, open); }

  // For launches on the queue, which never overlap. Each has room for piece_ids, or trip_bytes.
  struct Workspace {
    RowIndex* row_indices = nullptr;
    RowIndex* new_row_indices = nullptr;
    float* rates = nullptr;
    std::byte* peer_arrays = nullptr;
  };
  const Workspace& workspace() const { return workspace_; }

  // For launches on the queue: what `stream` is given from now on waits for them.
  void hand_over_to(DeviceStream stream) const;

  // A zeroed word of pinned memory, by which a kernel tells the host something with no copy. These
  // come from slabs, because freeing pinned memory would stall the whole GPU.
  std::uint64_t* take_host_word();
  void give_back(std::uint64_t* word);

 private:
  Device device_;
  Sizes sizes_;
  MemoryPool tables_;
  MemoryPool scratch_;
  std::mutex words_mutex_;
  std::vector<Pinned> slabs_;
  std::vector<std::uint64_t*> idle_words_;
  WorkQueue queue_;
  BufferPtr workspace_memory_;
  Workspace workspace_;
  Event handover_;
};

}  // namespace embank::gpu
