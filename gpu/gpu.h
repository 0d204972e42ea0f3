#pragma once

#include "core/kernels/accelerator.h"
#include "gpu/work_queue.h"
#include "storage/rows/row_store.h"

namespace embank::gpu {

// The sizes at which work and memory are cut into pieces. No result depends on them. Tests shrink
// them, so that small tables cross every boundary.
struct Sizes {
  // Of one copy between the host, or another GPU, and this one. It must hold the widest record.
  std::size_t trip_bytes = std::size_t{4} << 20;
  // The most ids that one kernel looks up.
  std::size_t piece_ids = std::size_t{1} << 20;
  // The most that a block of records takes.
  std::size_t block_bytes = std::size_t{32} << 20;
  // A full segment of the index has 2^this buckets: 2 MiB.
  std::uint32_t segment_bits = 14;
};

// What the shards on one GPU share. It must outlive them. Safe for many threads.
class Gpu {
 public:
  explicit Gpu(Device device, const Sizes& sizes = {});
  ~Gpu() { queue_.wait_until_finished(); }

  Device device() const { return device_; }
  const Sizes& sizes() const { return sizes_; }
  WorkQueue& queue() { return queue_; }

  // Memory for work on the queue. It is freed after the work that is queued when it is released.
  BufferPtr allocate(std::size_t bytes);
  // Memory for the arrays of one call. It is kept for later calls, until trim().
  BufferPtr allocate_scratch(std::size_t bytes, DeviceStream stream) const;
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

// The rows of a shard on that GPU. It takes no device memory until it has to.
std::unique_ptr<RowStore> make_row_store(const TableSpec& spec, Gpu& gpu);

// A client's work on a batch that lies on that GPU. The stream must be that GPU's.
std::unique_ptr<DeviceBatch> make_batch(Gpu& gpu, DeviceStream stream,
                                        std::function<void()> keep_waiting);

}  // namespace embank::gpu
