#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "client/gradient_sums.h"
#include "core/kernels/distinct.h"
#include "core/specs/spec_json.h"
#include "core/specs/spec_rules.h"
#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/features.h"
#include "python/native/gil.h"

namespace embank::python {
namespace {

// ids, offsets, weights, combiner, gradients
using LookupTuple =
    std::tuple<Numpy<const Id>, std::optional<Numpy<const Id>>, std::optional<Numpy<const float>>,
               std::optional<std::string>, Numpy<const float>>;

// Gives the distinct ids, and for each the sum that a push of these lookups would apply, bit for
// bit. Unlike a push it lets a NaN through, since a loss scaler expects to find them.
nb::tuple sum_by_id(const std::vector<LookupTuple>& lookups, std::uint32_t dim) {
  TableSpec spec;
  spec.dim = dim;
  std::vector<Gradient> gradients;
  std::vector<std::span<const Id>> batches;
  for (const auto& [ids, offsets, weights, combiner, values] : lookups) {
    Feature feature{spec.name, span_of(ids), span_of(offsets), span_of(weights)};
    if (offsets && combiner) feature.combiner = parse_combiner(*combiner);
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

// A pulled feature, the gradient of its rows, and the id that takes none.
using ToSumTuple =
    std::tuple<const PulledFeature*, nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>,
               std::optional<Id>>;

std::vector<std::optional<SummedGradient>> sum_pulled(const std::vector<ToSumTuple>& given) {
  std::vector<GradientToSum> gradients;
  gradients.reserve(given.size());
  for (const auto& [pulled, rows, padding] : given) {
    if (pulled == nullptr) throw nb::type_error("a sum needs a pulled feature, not None");
    const Feature& feature = pulled->feature;
    const bool has_whole_rows =
        rows.size() == 0 || (rows.stride(0) >= 0 && (rows.stride(1) == 1 || pulled->dim == 1));
    if (rows.shape(0) != feature.rows() || rows.shape(1) != pulled->dim || !has_whole_rows)
      throw table_error(feature.table, "the gradient does not have the layout of the pulled rows");
    gradients.push_back({&feature, &pulled->numbering,
                         StridedRows{rows.data(), static_cast<std::size_t>(rows.stride(0))},
                         pulled->dim, padding});
  }
  return without_gil([&] { return sum_ahead(gradients); });
}

nb::tuple copy_of_sums(const SummedGradient& summed) {
  const Rows copy = summed.in_batch_order();
  return nb::make_tuple(to_numpy(copy.ids, {copy.ids.size()}),
                        to_numpy(copy.rows, {copy.ids.size(), copy.dim}));
}

}  // namespace

void bind_sums(nb::module_& module) {
  module.def("sum_by_id", sum_by_id);
  const nb::class_<PulledFeature> pulled_feature(module, "PulledFeature");
  nb::class_<SummedGradient>(module, "SummedGradient")
      .def("times", &SummedGradient::times)
      .def("copy", copy_of_sums)
      .def("repeats", [](const SummedGradient& self) {
        const Array<const Id> ids = self.repeats();
        return to_numpy(ids, {ids.size()});
      });
  module.def("sum_ahead", sum_pulled);
}

}  // namespace embank::python
