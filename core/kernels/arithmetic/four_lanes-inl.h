// Four vectors as one lanes type, with what the generator of initial rows needs. Its formula is one
// long chain, and only chains that are written side by side overlap. See scalar_lanes.h.

template <class Vector>
struct Four {
  Vector a, b, c, d;
};

#define EMBANK_ON_FOUR(op)                                              \
  template <class Vector>                                               \
  HWY_INLINE Four<Vector> operator op(Four<Vector> x, Four<Vector> y) { \
    return {x.a op y.a, x.b op y.b, x.c op y.c, x.d op y.d};            \
  }
EMBANK_ON_FOUR(+)
EMBANK_ON_FOUR(-)
EMBANK_ON_FOUR(*)
EMBANK_ON_FOUR(/)
EMBANK_ON_FOUR(&)
EMBANK_ON_FOUR(^)
#undef EMBANK_ON_FOUR

struct FourLanes {
  using One = SimdLanes;
  using Float = Four<One::Float>;
  using Bits = Four<One::Bits>;
  static constexpr std::uint32_t kStep = One::kCount;
  static constexpr std::size_t kCount = 4 * One::kCount;

  static HWY_INLINE Float number(float value) {
    const One::Float one = One::number(value);
    return {one, one, one, one};
  }
  static HWY_INLINE Bits mask(std::uint32_t value) {
    const One::Bits one = One::mask(value);
    return {one, one, one, one};
  }
  static HWY_INLINE Bits count_from(std::uint32_t first) {
    return {One::count_from(first), One::count_from(first + kStep),
            One::count_from(first + 2 * kStep), One::count_from(first + 3 * kStep)};
  }

  static HWY_INLINE void store(Float x, float* to) {
    One::store(x.a, to);
    One::store(x.b, to + One::kCount);
    One::store(x.c, to + 2 * One::kCount);
    One::store(x.d, to + 3 * One::kCount);
  }

  static HWY_INLINE Float sqrt(Float x) {
    return {One::sqrt(x.a), One::sqrt(x.b), One::sqrt(x.c), One::sqrt(x.d)};
  }
  static HWY_INLINE Float if_less(Float left, Float right, Float yes, Float no) {
    return {One::if_less(left.a, right.a, yes.a, no.a), One::if_less(left.b, right.b, yes.b, no.b),
            One::if_less(left.c, right.c, yes.c, no.c), One::if_less(left.d, right.d, yes.d, no.d)};
  }
  static HWY_INLINE Bits shift_right(Bits x, int by) {
    return {One::shift_right(x.a, by), One::shift_right(x.b, by), One::shift_right(x.c, by),
            One::shift_right(x.d, by)};
  }

  static HWY_INLINE Bits bits_of(Float x) {
    return {One::bits_of(x.a), One::bits_of(x.b), One::bits_of(x.c), One::bits_of(x.d)};
  }
  static HWY_INLINE Float from_bits(Bits x) {
    return {One::from_bits(x.a), One::from_bits(x.b), One::from_bits(x.c), One::from_bits(x.d)};
  }
  static HWY_INLINE Float from_integer(Bits x) {
    return {One::from_integer(x.a), One::from_integer(x.b), One::from_integer(x.c),
            One::from_integer(x.d)};
  }
};
