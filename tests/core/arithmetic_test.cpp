#include "core/kernels/arithmetic/scalar_lanes.h"
#include "tests/support/checks.h"

namespace embank {
namespace {

#include "core/kernels/arithmetic/functions-inl.h"

#include "core/kernels/arithmetic/dtypes-inl.h"

using L = ScalarLanes;

TEST_CASE("power agrees with the C library") {
  for (const float exponent : {0.1F, 0.3F, 0.5F, 1.0F, 2.0F}) {
    for (int step = -120; step <= 120; ++step) {
      const float base = std::pow(1.21F, static_cast<float>(step));
      CHECK(power<L>(base, exponent) / std::pow(base, exponent) ==
            doctest::Approx(1).epsilon(3e-6));
    }
    CHECK(power<L>(0.0F, exponent) == 0);
  }
  CHECK(power<L>(0.0F, 0) == 1);
}

TEST_CASE("inverse_erf inverts erf, into the tails") {
  for (int step = -380; step <= 380; ++step) {
    const auto x = static_cast<float>(std::erf(step / 100.0));
    const double z = inverse_erf<L>(x);
    CHECK(std::erfc(std::abs(z)) / (1.0 - std::abs(x)) == doctest::Approx(1).epsilon(2e-5));
    CHECK(z * x >= 0);
  }
}

template <DType kType>
void check_codec(std::uint32_t largest, float largest_value, float smallest_value) {
  using Type = Codec<kType>;
  CHECK(Type::template widen<L>(largest) == largest_value);
  CHECK(Type::template widen<L>(1) == smallest_value);
  std::size_t wrong = 0;
  for (std::uint32_t bits = 0; bits < largest; ++bits) {
    const float low = Type::template widen<L>(bits);
    const float high = Type::template widen<L>(bits + 1);
    const float middle = low + (high - low) / 2;
    const bool right = low < high && Type::template widen<L>(bits | 0x8000U) == -low &&
                       Type::template nearest<L>(-low) == (bits | 0x8000U) &&
                       Type::template nearest<L>(std::nextafter(middle, low)) == bits &&
                       Type::template nearest<L>(middle) == bits + bits % 2 &&
                       Type::template nearest<L>(std::nextafter(middle, high)) == bits + 1 &&
                       Type::template stochastic<L>(low, 0xffffffff) == bits &&
                       Type::template stochastic<L>(middle, 0) == bits &&
                       Type::template stochastic<L>(middle, 0xffffffff) == bits + 1;
    wrong += right ? 0 : 1;
  }
  CHECK(wrong == 0);
  CHECK(Type::template nearest<L>(3.4e38F) == largest);
  CHECK(Type::template stochastic<L>(3.4e38F, 0xffffffff) == largest);
}

TEST_CASE("every 16-bit number rounds to nearest even, or stochastically to a neighbour") {
  check_codec<DType::float16>(0x7bff, 65504, 0x1p-24F);
  check_codec<DType::bfloat16>(0x7f7f, 0x1.fep127F, 0x1p-133F);
}

}  // namespace
}  // namespace embank
