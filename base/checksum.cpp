#include "base/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <iomanip>

#include "base/checksum_avx2.h"
#include "base/running_checksum.h"
#include "base/text.h"

namespace embank {
namespace {

void update_checksum(XXH3_state_t& state, Bytes piece) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2"))
    return update_checksum_with_avx2(&state, piece.data(), piece.size());
#endif
  XXH3_64bits_update(&state, piece.data(), piece.size());
}

}  // namespace

std::uint64_t checksum(Bytes bytes, std::uint64_t seed) {
  constexpr std::size_t kWorthAState = 4096;
  if (seed == 0 && bytes.size() >= kWorthAState) return checksum(std::span(&bytes, 1));
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::uint64_t checksum(std::span<const Bytes> pieces) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  for (const Bytes piece : pieces) update_checksum(state, piece);
  return XXH3_64bits_digest(&state);
}

struct RunningChecksum::State : XXH3_state_t {};

RunningChecksum::RunningChecksum() : state_(std::make_unique<State>()) {
  XXH3_64bits_reset(state_.get());
}

RunningChecksum::~RunningChecksum() = default;

void RunningChecksum::add(Bytes piece) {
  update_checksum(*state_, piece);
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
