#include "tests/gpu/emulation/races.h"

#include <cuda_runtime.h>

#include <vector>

#include "tests/gpu/emulation/memory.h"

namespace embank::emulation::races {
namespace {

// Time moves on with each barrier and each block.
struct Access {
  std::uint64_t time : 48 = 0;
  std::uint64_t thread : 15 = 0;
  std::uint64_t atomic : 1 = 0;
};

struct Cell {
  const void* address = nullptr;
  Access read;
  Access write;
};

// An address that falls on a taken cell replaces what is there.
constexpr unsigned kCellBits = 16;
Cell cells[1U << kCellBits];

thread_local bool in_kernel = false;
std::uintptr_t ignored_start = 0;
std::size_t ignored_bytes = 0;
std::uint64_t now = 0;
std::uint64_t block_start = 0;
std::uint64_t kernel_start = 0;

bool conflicts(Access earlier, const void* address, bool atomic) {
  if (earlier.time < kernel_start || (earlier.atomic && atomic)) return false;
  if (earlier.time >= block_start) return earlier.time == now && earlier.thread != threadIdx.x;
  return device_of(address) >= 0;  // What is not device memory is each block's shared memory.
}

}  // namespace

void ignore(const void* start, std::size_t bytes) {
  ignored_start = reinterpret_cast<std::uintptr_t>(start);
  ignored_bytes = bytes;
}

void begin_kernel() {
  kernel_start = ++now;
  in_kernel = true;
}

void end_kernel() {
  in_kernel = false;
}

void begin_block() {
  block_start = ++now;
}

void pass_barrier() {
  ++now;
}

void note(const void* address, bool writes, bool atomic) {
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  if (!in_kernel || number - ignored_start < ignored_bytes) return;
  Cell& cell = cells[number * 0x9e3779b97f4a7c15 >> (64 - kCellBits)];
  if (cell.address != address) cell = {address};
  in_kernel = false;  // The linker may have chosen instrumented copies of the library's templates.
  if (conflicts(cell.write, address, atomic) || (writes && conflicts(cell.read, address, atomic))) {
    fail("two threads race on one address");
  }
  in_kernel = true;
  (writes ? cell.write : cell.read) = {now, threadIdx.x, atomic};
}

}  // namespace embank::emulation::races

#if !defined(__SANITIZE_THREAD__)
// NOLINTBEGIN(clang-diagnostic-reserved-*)
#define EMBANK_HOOKS(size, ...)                            \
  void __tsan_read##size(void* address, ##__VA_ARGS__) {   \
    embank::emulation::races::note(address, false, false); \
  }                                                        \
  void __tsan_write##size(void* address, ##__VA_ARGS__) {  \
    embank::emulation::races::note(address, true, false);  \
  }

extern "C" {
EMBANK_HOOKS(1)
EMBANK_HOOKS(2)
EMBANK_HOOKS(4)
EMBANK_HOOKS(8)
EMBANK_HOOKS(16)
EMBANK_HOOKS(_range, std::size_t)
void __tsan_init() {}
void __tsan_vptr_update(void**, void*) {}
}
// NOLINTEND(clang-diagnostic-reserved-*)
#endif
