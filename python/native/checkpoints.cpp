#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/native/bindings.h"
#include "python/native/gil.h"
#include "storage/checkpoint/checkpoint_folder.h"

namespace embank::python {

namespace nb = nanobind;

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
  module.def(
      "checkpoints_at", [](const Path& path) { return checkpoints_at(*local_file_system(), path); },
      nb::call_guard<WithoutGil>());
  nb::enum_<CheckpointPurpose>(module, "CheckpointPurpose")
      .value("plain", CheckpointPurpose::plain)
      .value("save", CheckpointPurpose::save)
      .value("backup", CheckpointPurpose::backup);

  nb::class_<PendingCheckpoint>(module, "PendingCheckpoint")
      .def_prop_ro("version", &PendingCheckpoint::version)
      .def("wait", &PendingCheckpoint::wait, nb::call_guard<WithoutGil>());

  return nb::class_<Checkpoint>(module, "Checkpoint")
      .def("info", &Checkpoint::info)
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
