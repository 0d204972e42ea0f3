#include "net/not_inherited.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

namespace embank {
namespace {

// Linux's default limit on the descriptors of a process.
constexpr unsigned kMostDescriptors = 1U << 20;

// One bit for each descriptor. There is no lock, since a fork may copy one that is held.
constinit std::array<std::atomic<std::uint64_t>, kMostDescriptors / 64> not_inherited{};

// The numbers stay taken, because the objects that own them are copied into the child too.
void replace_in_child() {
  int nothing = -1;
  for (unsigned word = 0; word < not_inherited.size(); ++word) {
    if (not_inherited[word].load(std::memory_order_relaxed) == 0) continue;
    if (nothing < 0) nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (std::uint64_t bits = not_inherited[word].exchange(0); bits != 0; bits &= bits - 1)
      dup3(nothing, static_cast<int>(64 * word) + std::countr_zero(bits), O_CLOEXEC);
  }
  if (nothing >= 0) close(nothing);
}

[[maybe_unused]] const int kReplacesInChild = pthread_atfork(nullptr, nullptr, replace_in_child);

}  // namespace

NotInherited::NotInherited(int descriptor) : descriptor_(static_cast<unsigned>(descriptor)) {
  if (descriptor_ < kMostDescriptors)
    not_inherited[descriptor_ / 64] |= std::uint64_t{1} << descriptor_ % 64;
}

NotInherited::~NotInherited() {
  if (descriptor_ < kMostDescriptors)
    not_inherited[descriptor_ / 64] &= ~(std::uint64_t{1} << descriptor_ % 64);
}

}  // namespace embank
