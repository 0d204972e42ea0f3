#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/native/bindings.h"
#include "python/native/gil.h"
#include "storage/checkpoint/checkpoint_folder.h"

namespace embank::python {

namespace nb = nanobind;

nb::tuple info_tuple(const CheckpointInfo& info) {
  // A path need not be UTF-8.
  const nb::object path = nb::steal(PyUnicode_DecodeFSDefaultAndSize(
      info.path.data(), static_cast<Py_ssize_t>(info.path.size())));
  return nb::make_tuple(info.id, info.version, path, info.bytes, info.full, info.automatic,
                        info.created);
}

Extra extra_of(const nb::dict& given) {
  Extra extra;
  for (const auto [name, value] : given) {
    const auto bytes = nb::cast<nb::bytes>(value);
    extra[nb::cast<std::string>(name)] = Array<const std::byte>::copy_of(
        {static_cast<const std::byte*>(bytes.data()), bytes.size()});
  }
  return extra;
}

nb::class_<Checkpoint> bind_checkpoints(nb::module_& module) {
  module.def("check_not_url",
             [](const std::string& what, const Path& path) { check_not_url(what, path); });
  module.def(
      "checkpoint_id",
      [](const Path& path) {
        const auto files = local_file_system();
        return StoredCheckpoint::at(*files, locate_checkpoint(*files, path)).info().id;
      },
      nb::call_guard<WithoutGil>());

  nb::class_<PendingCheckpoint>(module, "PendingCheckpoint")
      .def_prop_ro("version", &PendingCheckpoint::version)
      .def("wait", [](const PendingCheckpoint& self) {
        return info_tuple(without_gil([&] { return self.wait(); }));
      });

  return nb::class_<Checkpoint>(module, "Checkpoint")
      .def("info", [](const Checkpoint& self) { return info_tuple(self.info()); })
      .def("extra_names", &Checkpoint::extra_names)
      .def("extra",
           [](const Checkpoint& self) {
             nb::dict all;
             for (const auto& [name, bytes] : without_gil([&] { return self.extra(); })) {
               all[nb::cast(name)] = nb::bytes(bytes.data(), bytes.size());
             }
             return all;
           })
      .def("verify", &Checkpoint::verify, nb::call_guard<WithoutGil>());
}

}  // namespace embank::python
