#include "tests/gpu/emulation/memory.h"

#include <cuda_runtime.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

namespace embank::emulation {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

constexpr std::align_val_t kAlignment{256};
constexpr std::size_t kMostGarbage = std::size_t{1} << 20;

struct Allocation {
  std::size_t bytes = 0;
  int device = 0;
};

auto& allocations() {
  static auto* const all = new std::map<const void*, Allocation>();
  return *all;
}

// -1 where there are no protection keys.
int key_of(int device) {
  static const auto keys = [] {
    std::array<int, kMostDevices> all{};
    for (int& key : all) key = kSanitized ? -1 : pkey_alloc(0, PKEY_DISABLE_ACCESS);
    return all;
  }();
  return device < 0 ? -1 : keys.at(device);
}

}  // namespace

DeviceAccess::DeviceAccess(int device) : key_(key_of(device)) {
  if (key_ < 0) return;
  earlier_rights_ = pkey_get(key_);
  pkey_set(key_, 0);
}

DeviceAccess::~DeviceAccess() {
  if (key_ >= 0) pkey_set(key_, earlier_rights_);
}

void* allocate_on(int device, std::size_t bytes) {
  constexpr int kReadWrite = PROT_READ | PROT_WRITE;
  void* const data = kSanitized
                         ? ::operator new(bytes, kAlignment)
                         : mmap(nullptr, bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail("the host is out of memory");
  std::memset(data, 0xcb, std::min(bytes, kMostGarbage));
  if (key_of(device) >= 0) pkey_mprotect(data, bytes, kReadWrite, key_of(device));
  allocations()[data] = {bytes, device};
  return data;
}

void release(void* data) {
  kSanitized ? ::operator delete(data, kAlignment) : void(munmap(data, size_of(data)));
  allocations().erase(data);
}

std::size_t size_of(const void* data) {
  const auto found = allocations().find(data);
  if (found == allocations().end()) fail("this is not an allocation");
  return found->second.bytes;
}

int device_of(const void* address) {
  auto after = allocations().upper_bound(address);
  if (after == allocations().begin()) return -1;
  const auto& [start, allocation] = *--after;
  return address < static_cast<const std::byte*>(start) + allocation.bytes ? allocation.device : -1;
}

}  // namespace embank::emulation
