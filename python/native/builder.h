#pragma once

#include <nanobind/nanobind.h>

namespace embank::python {

// Adds the CheckpointBuilder class, through which imports write.
void bind_builder(nanobind::module_& module);

}  // namespace embank::python
