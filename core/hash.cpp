#include "core/hash.h"

#include <random>

namespace embank {

std::uint64_t random_bits() {
  std::random_device device;
  return std::uint64_t{device()} << 32 | device();
}

std::uint64_t process_salt() {
  static const std::uint64_t salt = random_bits();
  return salt;
}

}  // namespace embank
