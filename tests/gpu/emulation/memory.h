// The emulated GPUs' memory. The caller holds the emulation's lock.
#pragma once

#include <cstddef>

namespace embank::emulation {

inline constexpr int kMostDevices = 8;

void* allocate_on(int device, std::size_t bytes);
void release(void* data);
std::size_t size_of(const void* data);

// -1 for the host's memory.
int device_of(const void* address);

// While this lives, the thread may touch that device's memory.
class DeviceAccess {
 public:
  explicit DeviceAccess(int device);
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
  ~DeviceAccess();

 private:
  int key_;
  int earlier_rights_ = 0;
};

}  // namespace embank::emulation
