// Conversions between float32 and the stored dtypes. Narrowing saturates at the largest finite
// value. See scalar_lanes.h.

template <DType kType>
struct Codec;

template <>
struct Codec<DType::float32> {
  using Stored = float;

  template <class L>
  static EMBANK_HOST_DEVICE typename L::Float widen(typename L::Float stored) {
    return stored;
  }
  template <class L>
  static EMBANK_HOST_DEVICE typename L::Float nearest(typename L::Float value) {
    return value;
  }
  template <class L>
  static EMBANK_HOST_DEVICE typename L::Float stochastic(typename L::Float value,
                                                         typename L::Bits /*noise*/) {
    return value;
  }
};

template <class L>
EMBANK_HOST_DEVICE typename L::Bits magnitude_bits(typename L::Float value, std::uint32_t most) {
  return smaller<L>(L::bits_of(value) & L::mask(0x7fffffff), L::mask(most));
}

template <class L>
EMBANK_HOST_DEVICE typename L::Bits sign_of_16(typename L::Float value) {
  return L::shift_right(L::bits_of(value), 16) & L::mask(0x8000);
}

template <>
struct Codec<DType::bfloat16> {
  using Stored = std::uint16_t;
  static constexpr std::uint32_t kLargest = 0x7f7f0000;

  template <class L>
  static EMBANK_HOST_DEVICE typename L::Float widen(typename L::Bits stored) {
    return L::from_bits(L::shift_left(stored, 16));
  }
  template <class L>
  static EMBANK_HOST_DEVICE typename L::Bits nearest(typename L::Float value) {
    const auto odd = L::shift_right(L::bits_of(value), 16) & L::mask(1);
    return stochastic<L>(value, L::mask(0x7fff) + odd);
  }
  template <class L>
  static EMBANK_HOST_DEVICE typename L::Bits stochastic(typename L::Float value,
                                                        typename L::Bits noise) {
    const auto nudged = magnitude_bits<L>(value, kLargest) + (noise & L::mask(0xffff));
    return L::shift_right(nudged, 16) | sign_of_16<L>(value);
  }
};

template <>
struct Codec<DType::float16> {
  using Stored = std::uint16_t;
  // As float32 bits.
  static constexpr std::uint32_t kLargest = 0x477fe000;
  static constexpr std::uint32_t kSmallestNormal = 0x38800000;
  static constexpr std::uint32_t kRebias = 0x38000000;

  template <class L>
  static EMBANK_HOST_DEVICE typename L::Float widen(typename L::Bits stored) {
    const auto magnitude = stored & L::mask(0x7fff);
    const auto normal = L::shift_left(magnitude, 13) + L::mask(kRebias);
    const auto subnormal = L::bits_of(L::from_integer(magnitude) * L::number(0x1p-24F));
    const auto sign = L::shift_left(stored & L::mask(0x8000), 16);
    return L::from_bits(L::if_less(magnitude, L::mask(0x400), subnormal, normal) | sign);
  }
  template <class L>
  static EMBANK_HOST_DEVICE typename L::Bits nearest(typename L::Float value) {
    const auto magnitude = magnitude_bits<L>(value, kLargest);
    const auto odd = L::shift_right(magnitude, 13) & L::mask(1);
    const auto normal = L::shift_right(magnitude - L::mask(kRebias - 0xfff) + odd, 13);
    // Next to 0.5, float32 has the spacing of float16's subnormals, so the addition rounds for us.
    const auto half = L::number(0.5F);
    const auto subnormal = L::bits_of(L::from_bits(magnitude) + half) - L::bits_of(half);
    return L::if_less(magnitude, L::mask(kSmallestNormal), subnormal, normal) |
           sign_of_16<L>(value);
  }
  template <class L>
  static EMBANK_HOST_DEVICE typename L::Bits stochastic(typename L::Float value,
                                                        typename L::Bits noise) {
    const auto magnitude = magnitude_bits<L>(value, kLargest);
    // Adding the smallest normal number lines a subnormal's bits up with the mantissa.
    const auto subnormal =
        L::bits_of(L::from_bits(magnitude) + L::number(0x1p-14F)) - L::mask(kSmallestNormal);
    const auto wide =
        L::if_less(magnitude, L::mask(kSmallestNormal), subnormal, magnitude - L::mask(kRebias));
    return L::shift_right(wide + (noise & L::mask(0x1fff)), 13) | sign_of_16<L>(value);
  }
};
