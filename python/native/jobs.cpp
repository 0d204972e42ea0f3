// The values of embank/jobs.h.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "python/native/bindings.h"

namespace embank::python {

void bind_jobs(nanobind::module_& module) {
  namespace nb = nanobind;
  using Names = std::vector<std::string>;
  nb::class_<JobIdentity>(module, "JobIdentity")
      .def(nb::init<std::uint64_t, std::uint64_t, std::optional<std::uint32_t>>(), nb::arg(),
           nb::arg(), nb::arg().none());
  nb::class_<RestoreScope>(module, "RestoreScope").def(nb::init<Names, Names, Version>());
  nb::class_<RestoreOptions>(module, "RestoreOptions")
      .def(nb::init<bool, std::vector<std::uint64_t>, std::optional<RestoreScope>>(), nb::arg(),
           nb::arg(), nb::arg().none());
  nb::class_<UsedTable>(module, "UsedTable")
      .def_ro("name", &UsedTable::name)
      .def_ro("was_pushed_to", &UsedTable::was_pushed_to)
      .def_ro("was_created", &UsedTable::was_created)
      .def_ro("changes", &UsedTable::changes);
  nb::class_<TableIdentity>(module, "TableIdentity")
      .def_ro("name", &TableIdentity::name)
      .def_ro("origin", &TableIdentity::origin)
      .def_ro("mark", &TableIdentity::mark)
      .def_ro("provenance", &TableIdentity::provenance)
      .def_ro("is_untouched", &TableIdentity::is_untouched);
  nb::class_<Identities>(module, "Identities")
      .def_ro("tables", &Identities::tables)
      .def_ro("is_read_only", &Identities::is_read_only)
      .def_ro("epoch", &Identities::epoch);
  nb::class_<Usage>(module, "Usage")
      .def_ro("tables", &Usage::tables)
      .def_ro("has_lost_pushes", &Usage::has_lost_pushes);
  nb::class_<TableActivity>(module, "TableActivity")
      .def_ro("name", &TableActivity::name)
      .def_ro("origin", &TableActivity::origin)
      .def_ro("changed_at", &TableActivity::changed_at)
      .def_ro("pushed_at", &TableActivity::pushed_at)
      .def_ro("is_in_training", &TableActivity::is_in_training)
      .def_ro("silent_millis", &TableActivity::silent_millis);
}

}  // namespace embank::python
