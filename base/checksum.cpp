#include "base/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <iomanip>

#include "base/text.h"

namespace embank {

std::uint64_t checksum(Bytes bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::uint64_t checksum(std::span<const Bytes> pieces) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  for (const Bytes piece : pieces) XXH3_64bits_update(&state, piece.data(), piece.size());
  return XXH3_64bits_digest(&state);
}

std::string to_hex(std::uint64_t number) {
  return concat(std::hex, std::setfill('0'), std::setw(16), number);
}

}  // namespace embank
