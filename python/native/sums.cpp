#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "client/gradient_sums.h"
#include "core/kernels/distinct.h"
#include "core/specs/spec_json.h"
#include "core/specs/spec_rules.h"
#include "python/native/arrays.h"
#include "python/native/bindings.h"

namespace embank::python {
namespace {

// ids, offsets, weights, combiner, gradients
using LookupTuple = std::tuple<Numpy<const Id>, std::optional<Numpy<const Id>>,
                               std::optional<Numpy<const float>>, std::string, Numpy<const float>>;

// Gives the distinct ids, and for each the sum that a push of these lookups would apply, bit for
// bit. Unlike a push it lets a NaN through, since a loss scaler expects to find them.
nb::tuple sum_by_id(const std::vector<LookupTuple>& lookups, std::uint32_t dim) {
  TableSpec spec;
  spec.dim = dim;
  std::vector<Gradient> gradients;
  std::vector<std::span<const Id>> batches;
  for (const auto& [ids, offsets, weights, combiner, values] : lookups) {
    Feature feature{spec.name, span_of(ids), span_of(offsets), span_of(weights)};
    if (offsets) feature.combiner = parse_combiner(combiner);
    check_feature(feature, spec);
    check_matrix(spec, "the gradients", values.size(), feature.rows(), dim);
    batches.push_back(feature.ids);
    gradients.push_back({std::move(feature), span_of(values)});
  }
  const Distinct distinct = find_distinct(batches);
  const auto rows = Array<float>::uninitialized(distinct.ids.size() * dim);
  GradientSums sums(rows.data(), distinct.ids.size(), dim);
  const std::uint32_t* numbers = distinct.numbers.data();
  for (const Gradient& gradient : gradients) {
    add_gradient(sums, numbers, gradient, spec);
    numbers += gradient.feature.ids.size();
  }
  sums.finish();
  return nb::make_tuple(to_numpy(distinct.ids, {distinct.ids.size()}),
                        to_numpy(rows, {distinct.ids.size(), dim}));
}

}  // namespace

void bind_sums(nb::module_& module) {
  module.def("sum_by_id", sum_by_id);
}

}  // namespace embank::python
