#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/specs/spec_json.h"
#include "python/native/arrays.h"
#include "python/native/bindings.h"
#include "python/native/gil.h"
#include "storage/checkpoint/checkpoint_builder.h"

namespace embank::python {
namespace {

using Floats = Numpy<const float>;

Array<const float> borrowed(const Floats& array) {
  return Array<const float>::borrow(span_of(array));
}

void add_rows(CheckpointBuilder& builder, const Numpy<const Id>& ids, const Floats& rows,
              const std::vector<std::pair<std::string, Floats>>& given) {
  std::vector<SlotValues> slots;
  slots.reserve(given.size());
  for (const auto& [name, values] : given) slots.push_back({name, borrowed(values)});
  const WithoutGil released;
  builder.add_rows(span_of(ids), span_of(rows), slots);
}

void set_dense(
    CheckpointBuilder& builder,
    const std::vector<std::tuple<std::string, Floats, std::optional<Numpy<const Id>>>>& given) {
  std::vector<DenseValues> parameters;
  parameters.reserve(given.size());
  for (const auto& [name, values, unused_rows] : given) {
    const Shape shape(values.shape_ptr(), values.shape_ptr() + values.ndim());
    parameters.push_back({name, shape, borrowed(values)});
  }
  const WithoutGil released;
  builder.set_dense(std::move(parameters));
}

}  // namespace

void bind_builder(nb::module_& module) {
  nb::class_<CheckpointBuilder>(module, "CheckpointBuilder")
      .def("__init__",
           [](CheckpointBuilder* self, const Path& folder, Version version) {
             new (self) CheckpointBuilder(local_file_system(), folder, version);
           })
      .def("begin_table", [](CheckpointBuilder& self, const std::string& name,
                             const std::string& spec) { self.begin_table(parse_spec(name, spec)); })
      .def("add_rows", add_rows)
      .def("end_table", &CheckpointBuilder::end_table)
      .def("set_dense", set_dense)
      .def("publish",
           [](CheckpointBuilder& self, const nb::dict& given) {
             const Extra extra = extra_of(given);
             return without_gil([&] { return self.publish(extra); });
           })
      .def("abandon", &CheckpointBuilder::abandon);
}

}  // namespace embank::python
