#include "core/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <random>

#include "embank/data.h"

namespace embank {

Id hash_id(std::string_view text) {
  return static_cast<Id>(XXH3_64bits(text.data(), text.size()));
}

std::uint64_t random_bits() {
  std::random_device device;
  return std::uint64_t{device()} << 32 | device();
}

std::uint64_t process_salt() {
  static const std::uint64_t salt = random_bits();
  return salt;
}

}  // namespace embank
