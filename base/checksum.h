#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace embank {

using Bytes = std::span<const std::byte>;

inline Bytes bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

// XXH3-64.
std::uint64_t checksum(Bytes bytes, std::uint64_t seed = 0);
// The checksum of the pieces laid end to end.
std::uint64_t checksum(std::span<const Bytes> pieces);

// Always 16 hexadecimal digits.
std::string to_hex(std::uint64_t number);

}  // namespace embank
