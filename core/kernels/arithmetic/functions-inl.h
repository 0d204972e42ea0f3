// Elementary functions with no libm in them. See scalar_lanes.h.

template <class L, class T>
EMBANK_HOST_DEVICE T smaller(T one, T other) {
  return L::if_less(other, one, other, one);
}

template <class L, class T>
EMBANK_HOST_DEVICE T larger(T one, T other) {
  return L::if_less(one, other, other, one);
}

template <class L, class Float = typename L::Float>
EMBANK_HOST_DEVICE Float clamped(Float value, float lowest, float highest) {
  return smaller<L>(larger<L>(value, L::number(lowest)), L::number(highest));
}

// Coefficients run from the constant term upward.
template <class L, class Float = typename L::Float, class... Higher>
EMBANK_HOST_DEVICE Float polynomial([[maybe_unused]] Float x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return L::number(constant);
  } else {
    return L::number(constant) + x * polynomial<L>(x, higher...);
  }
}

// For positive normal numbers.
template <class L, class Float = typename L::Float>
EMBANK_HOST_DEVICE Float natural_log(Float x) {
  // x = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
  constexpr std::uint32_t kRootHalf = 0x3f3504f3;
  const auto shifted = L::bits_of(x) + L::mask(0x3f800000 - kRootHalf);
  const Float exponent = L::from_integer(L::shift_right(shifted, 23) - L::mask(127));
  const Float mantissa = L::from_bits((shifted & L::mask(0x7fffff)) + L::mask(kRootHalf));
  // log(m) = 2 atanh((m - 1) / (m + 1))
  const Float ratio = (mantissa - L::number(1)) / (mantissa + L::number(1));
  const Float series = polynomial<L>(ratio * ratio, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
  return exponent * L::number(0.69314718F) + ratio * series;
}

template <class L, class Float = typename L::Float>
EMBANK_HOST_DEVICE Float natural_exp(Float x) {
  x = clamped<L>(x, -87, 88);
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const Float rounder = L::number(0x1.8p23F);
  const Float shifted = x * L::number(1.44269504F) + rounder;
  const Float exponent = shifted - rounder;
  // log(2) in two parts, the first short enough for its product to be exact.
  const Float rest = x - exponent * L::number(0.693359375F) + exponent * L::number(2.12194440e-4F);
  const Float series = polynomial<L>(rest, 1.0F, 1.0F, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120,
                                     1.0F / 720, 1.0F / 5040);
  return series * L::from_bits(L::shift_left(L::bits_of(shifted) + L::mask(127), 23));
}

// For base >= 0 and exponent >= 0.
template <class L, class Float = typename L::Float>
EMBANK_HOST_DEVICE Float power(Float base, float exponent) {
  if (exponent == 0.5F) return L::sqrt(base);
  if (exponent == 0) return L::number(1);
  const Float result = natural_exp<L>(L::number(exponent) * natural_log<L>(base));
  return L::if_less(base, L::number(0x1p-126F), L::number(0), result);
}

// For -1 < x < 1. The coefficients are from M. Giles, "Approximating the erfinv function".
// `is_central` promises that |x| < 0.99, which spares the tail and changes no bit.
template <class L, class Float = typename L::Float>
EMBANK_HOST_DEVICE Float inverse_erf(Float x, bool is_central = false) {
  const Float one = L::number(1);
  const Float w = L::number(0) - natural_log<L>((one - x) * (one + x));
  const Float centre = polynomial<L>(
      w - L::number(2.5F), 1.50140941F, 0.246640727F, -0.00417768164F, -0.00125372503F,
      0.00021858087F, -4.39150654e-06F, -3.5233877e-06F, 3.43273939e-07F, 2.81022636e-08F);
  if (is_central) return x * centre;
  const Float tail =
      polynomial<L>(L::sqrt(larger<L>(w, one)) - L::number(3), 2.83297682F, 1.00167406F,
                    0.00943887047F, -0.0076224613F, 0.00573950773F, -0.00367342844F, 0.00134934322F,
                    0.000100950558F, -0.000200214257F);
  return x * L::if_less(w, L::number(5), centre, tail);
}
