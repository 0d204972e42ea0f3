#include "core/kernels/hash.h"

#include <atomic>
#include <random>

namespace embank {

std::uint64_t random_bits() {
  std::random_device device;
  return std::uint64_t{device()} << 32 | device();
}

std::uint64_t process_salt() {
  // A static with an initializer that runs here would not be safe across a fork: see base/fork.h.
  static constinit std::atomic<std::uint64_t> salt = 0;
  if (std::uint64_t none = 0; salt == none) salt.compare_exchange_strong(none, random_bits() | 1);
  return salt;
}

}  // namespace embank
