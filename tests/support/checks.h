#pragma once

#include <doctest/doctest.h>

#include <cstring>
#include <random>
#include <vector>

#include "core/model/errors.h"

namespace embank::testing {

// Checks that `work` throws an Error of this kind whose text holds `words`.
template <class Work>
void check_refused(ErrorKind kind, std::string_view words, Work work) {
  const std::optional<Error> error = failure_of(work);
  REQUIRE(error.has_value());
  const std::string text = error->what();
  INFO(text);
  CHECK(error->kind() == kind);
  CHECK(text.find(words) != std::string::npos);
}

inline std::vector<float> random_floats(std::size_t count, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

template <class Range>
auto to_vector(const Range& range) {
  return std::vector(range.begin(), range.end());
}

inline bool same_bits(std::span<const float> one, std::span<const float> other) {
  return one.size() == other.size() &&
         (one.empty() || std::memcmp(one.data(), other.data(), one.size_bytes()) == 0);
}

}  // namespace embank::testing
