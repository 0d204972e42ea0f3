// The arithmetic in this folder is written once, as templates over a "lanes" type L: L::Float and
// L::Bits hold one or many numbers, with the usual operators and the functions below. Every
// operation is exact or rounded as IEEE 754 says, so all lanes types give the same bits.
//
// The -inl.h files have no include guard and include nothing: they are read once for each
// instruction set, inside its namespace, after this header.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/host_device.h"
#include "core/kernels/hash.h"
#include "core/kernels/row_format.h"
#include "core/kernels/update_rule.h"

namespace embank {

// One number at a time, for the tail of a row.
struct ScalarLanes {
  using Float = float;
  using Bits = std::uint32_t;

  static EMBANK_HOST_DEVICE Float number(float value) { return value; }
  static EMBANK_HOST_DEVICE Bits mask(std::uint32_t value) { return value; }
  // first, first + 1, ... across the lanes.
  static EMBANK_HOST_DEVICE Bits count_from(std::uint32_t first) { return first; }

  static EMBANK_HOST_DEVICE Float load(const float* from) { return *from; }
  static EMBANK_HOST_DEVICE void store(Float value, float* to) { *to = value; }
  static EMBANK_HOST_DEVICE Bits load(const std::uint16_t* from) { return *from; }
  static EMBANK_HOST_DEVICE void store(Bits value, std::uint16_t* to) {
    *to = static_cast<std::uint16_t>(value);
  }

  static EMBANK_HOST_DEVICE Float sqrt(Float value) { return std::sqrt(value); }

  // left < right ? yes : no. Bits must be below 2^31 to be compared.
  template <class T>
  static EMBANK_HOST_DEVICE T if_less(T left, T right, T yes, T no) {
    return left < right ? yes : no;
  }

  static EMBANK_HOST_DEVICE Bits shift_left(Bits value, int by) { return value << by; }
  static EMBANK_HOST_DEVICE Bits shift_right(Bits value, int by) { return value >> by; }

  static EMBANK_HOST_DEVICE Bits bits_of(Float value) {
    Bits bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    return bits;
  }
  static EMBANK_HOST_DEVICE Float from_bits(Bits bits) {
    Float value = 0;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }
  // Converts the bits, read as a signed integer, to a float.
  static EMBANK_HOST_DEVICE Float from_integer(Bits bits) {
    return static_cast<float>(static_cast<std::int32_t>(bits));
  }
};

}  // namespace embank
