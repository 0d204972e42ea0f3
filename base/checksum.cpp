#include "base/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <iomanip>

#include "base/running_checksum.h"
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

struct RunningChecksum::State : XXH3_state_t {};

RunningChecksum::RunningChecksum() : state_(std::make_unique<State>()) {
  XXH3_64bits_reset(state_.get());
}

RunningChecksum::~RunningChecksum() = default;

void RunningChecksum::add(Bytes piece) {
  XXH3_64bits_update(state_.get(), piece.data(), piece.size());
}

std::uint64_t RunningChecksum::finish() {
  const std::uint64_t sum = XXH3_64bits_digest(state_.get());
  XXH3_64bits_reset(state_.get());
  return sum;
}

std::string to_hex(std::uint64_t number) {
  return concat(std::hex, std::setfill('0'), std::setw(16), number);
}

}  // namespace embank
