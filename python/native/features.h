// Features as Python gives them.
#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "client/summed_gradient.h"
#include "core/model/errors.h"
#include "core/specs/options.h"
#include "core/specs/spec_json.h"
#include "core/specs/spec_rules.h"
#include "python/native/arrays.h"

namespace embank::python {

// table, ids, offsets, weights, combiner
template <class IdArray, class FloatArray>
using FeatureOf = std::tuple<std::string, IdArray, std::optional<IdArray>,
                             std::optional<FloatArray>, std::optional<std::string>>;
using FeatureTuple = FeatureOf<Numpy<const Id>, Numpy<const float>>;

template <class IdArray, class FloatArray>
Feature feature_of(const FeatureOf<IdArray, FloatArray>& given) {
  const auto& [table, ids, offsets, weights, combiner] = given;
  Feature feature{table, span_of(ids), span_of(offsets), span_of(weights)};
  try {
    if (combiner) feature.combiner = parse_combiner(*combiner);
  } catch (const OptionError& error) {
    throw table_error(table, error.what());
  }
  return feature;
}

// A feature that a layer has pulled, kept until its gradient is summed. The store has checked the
// arrays, and nobody may edit them.
struct PulledFeature {
  FeatureTuple arrays;
  Feature feature;
  std::uint32_t dim = 0;
  Numbering numbering;
};

}  // namespace embank::python
