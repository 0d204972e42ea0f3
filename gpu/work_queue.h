#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "embank/error.h"
#include "gpu/runtime.h"

namespace embank::gpu {

// The work of all shards on one GPU, in one order. Callers never wait: one thread packs and
// launches their jobs, and another waits for the GPU and unpacks.
//
// Jobs that are waiting together share a trip: one copy in, their kernels, one copy out and one
// synchronisation. Copies have streams of their own, so trips overlap.
//
// After any failure the GPU counts as lost: no more jobs run, and every callback gets the error.
class WorkQueue {
 public:
  using Done = std::function<void(std::optional<Error>)>;
  using Launch = std::function<void(cudaStream_t)>;

  // Matching stretches of pinned and device memory, each aligned to kAlignment.
  struct Staging {
    std::byte* host_in = nullptr;
    std::byte* device_in = nullptr;
    std::byte* device_out = nullptr;
    std::byte* host_out = nullptr;
  };
  static constexpr std::size_t kAlignment = 256;

  class Trip {
   public:
    virtual ~Trip() = default;
    // Room of up to trip_bytes each way, until the next call. It may wait for an earlier trip.
    virtual Staging stage(std::size_t in_bytes, std::size_t out_bytes) = 0;
    // Runs once what was staged is on its way to the GPU.
    virtual void launch(Launch launch) = 0;
    // Runs once the results are back.
    virtual void on_return(std::function<void()> unpack) = 0;
  };
  using Job = std::function<void(Trip&)>;

  WorkQueue(Device device, const MemoryPool& pool, std::size_t trip_bytes);
  // Finishes what is queued.
  ~WorkQueue();

  // Where the kernels run.
  DeviceStream stream() const;

  void add(Job job) { enqueue({.job = std::move(job)}); }
  // A job that stages nothing. What it holds is released after it has run.
  void launch(Launch launch);
  void when_launched(Done done) { enqueue({.done = std::move(done)}); }
  void when_finished(Done done) { enqueue({.done = std::move(done), .until_finished = true}); }

  // Never call this from a job or a callback.
  void wait_until_finished();

  // Throws if the GPU is lost.
  void check_intact() const;

 private:
  class Packer;
  struct Buffers {
    Pinned host_in;
    Pinned host_out;
    BufferPtr device_in;
    BufferPtr device_out;
  };
  struct Item {
    Job job;
    Done done;
    bool until_finished = false;
  };
  struct Return {
    Event arrived;
    Buffers* buffers = nullptr;
    std::vector<std::function<void()>> unpacks;
    std::vector<Done> callbacks;
  };

  void enqueue(Item item);
  void submit_all();
  void complete_all();
  std::optional<Error> failure() const;
  template <class Work>
  void unless_lost(Work work);

  Device device_;
  std::size_t trip_bytes_;
  Stream kernels_;
  Stream uploads_;
  Stream downloads_;
  Event handover_;
  std::vector<Buffers> buffers_;

  mutable std::mutex mutex_;
  std::condition_variable submitter_wake_;
  std::condition_variable completer_wake_;
  std::deque<Item> items_;
  std::deque<Return> returns_;
  std::vector<Buffers*> idle_buffers_;
  std::optional<Error> failure_;
  bool no_more_items_ = false;
  bool no_more_returns_ = false;
  std::thread submitter_;
  std::thread completer_;
};

inline std::size_t aligned(std::size_t bytes) {
  return (bytes + WorkQueue::kAlignment - 1) / WorkQueue::kAlignment * WorkQueue::kAlignment;
}

}  // namespace embank::gpu
