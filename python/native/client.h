#pragma once

#include <nanobind/nanobind.h>

namespace embank::python {

// Adds the Client class, with `open` and `connect`.
void bind_client(nanobind::module_& module);

}  // namespace embank::python
