// The counter-based generator of initial rows. Initial rows are never stored, so its results must
// stay the same in every release. See scalar_lanes.h.

// MurmurHash3's finalizer.
template <class L, class Bits = typename L::Bits>
EMBANK_HOST_DEVICE Bits mix32(Bits bits) {
  bits = (bits ^ L::shift_right(bits, 16)) * L::mask(0x85ebca6b);
  bits = (bits ^ L::shift_right(bits, 13)) * L::mask(0xc2b2ae35);
  return bits ^ L::shift_right(bits, 16);
}

template <class L>
EMBANK_HOST_DEVICE typename L::Bits column_bits(std::uint64_t row_key, std::uint32_t column) {
  const auto counter = L::count_from(column) * L::mask(0x9e3779b9);
  const auto low = L::mask(static_cast<std::uint32_t>(row_key));
  const auto high = L::mask(static_cast<std::uint32_t>(row_key >> 32));
  return mix32<L>(mix32<L>(counter + low) ^ high);
}

// `row_key` is derive_key(rule.key, id).
template <class L>
EMBANK_HOST_DEVICE typename L::Float initial_value(const InitialRule& rule, std::uint64_t row_key,
                                                   std::uint32_t column) {
  using Draw = InitialRule::Draw;
  if (rule.draw == Draw::none) return L::number(rule.offset);
  auto draw = L::from_integer(L::shift_right(column_bits<L>(row_key, column), 8));
  if (rule.draw == Draw::uniform) {
    draw = draw * L::number(0x1p-24F);
  } else {
    // Spread evenly over (-1, 1), or over the part of it that erf maps two deviations to.
    draw = (draw - L::number(8388607.5F)) * L::number(0x1p-23F);
    const bool is_truncated = rule.draw == Draw::truncated_normal;
    if (is_truncated) draw = draw * L::number(0.95449974F);
    draw = inverse_erf<L>(draw, is_truncated) * L::number(1.41421356F);
  }
  return clamped<L>(L::number(rule.offset) + L::number(rule.scale) * draw, rule.lowest,
                    rule.highest);
}
