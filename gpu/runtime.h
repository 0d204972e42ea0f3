// Owners of CUDA's resources. Failures are thrown as Error.
#pragma once

#include <cuda_runtime.h>

#include <memory>

#include "core/model/device.h"

namespace embank::gpu {

// Full memory is out_of_capacity, and anything else unavailable.
void check(cudaError_t status);

// Makes a GPU the thread's current one, for the life of this object. Meanwhile, a CUDA graph that
// another thread is capturing does not forbid this one's calls.
class CurrentDevice {
 public:
  explicit CurrentDevice(Device device);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  void* earlier_context_ = nullptr;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
};

inline cudaStream_t cuda_stream(DeviceStream stream) {
  return reinterpret_cast<cudaStream_t>(stream.handle);  // NOLINT(performance-no-int-to-ptr)
}

template <auto kDestroy>
struct Destroy {
  template <class Handle>
  void operator()(Handle handle) const {
    kDestroy(handle);
  }
};

template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Pinned = Owned<std::byte*, cudaFreeHost>;

// These belong to the current GPU.
Stream make_stream();
Event make_event();
Pinned make_pinned(std::size_t bytes);  // Kernels can use it under the same address.

// For an event that any thread may be the last to hold.
std::shared_ptr<void> share(Event event, Device device);

// What `then` is given from now on waits for what `first` has now. The event is `first`'s GPU's.
void order(cudaStream_t first, const Event& event, cudaStream_t then);

// Device memory that is taken and freed in the order of a stream, so neither waits for the GPU.
class Buffer {
 public:
  Buffer(cudaMemPool_t pool, std::size_t bytes, DeviceStream stream);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(data_);
  }
  std::size_t size() const { return size_; }

  // Only once the first stream has finished with it.
  void move_to(DeviceStream stream) { stream_ = stream; }

 private:
  void* data_ = nullptr;
  std::size_t size_;
  DeviceStream stream_;
};

using BufferPtr = std::shared_ptr<Buffer>;

class MemoryPool {
 public:
  // Up to `kept_bytes` stay with the pool when they are freed.
  MemoryPool(Device device, std::uint64_t kept_bytes);

  BufferPtr allocate(std::size_t bytes, DeviceStream stream) const {
    return std::make_shared<Buffer>(pool_.get(), bytes, stream);
  }

  void trim() const;

  // Lets copies to and from that GPU go over a direct link, if there is one.
  void set_link(Device peer, bool open) const;

 private:
  Device device_;
  Owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
};

}  // namespace embank::gpu
