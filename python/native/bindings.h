// The parts of the module embank._native. python/embank/_native.pyi has its types.
#pragma once

#include <nanobind/nanobind.h>

#include "embank/client.h"

namespace embank::python {

// The tuple (id, version, path, bytes, full, automatic, created).
nanobind::tuple info_tuple(const CheckpointInfo& info);

Extra extra_of(const nanobind::dict& given);

// Adds the Client class, with `open` and `connect`.
void bind_client(nanobind::module_& module);

// Adds the CheckpointBuilder class, through which imports write.
void bind_builder(nanobind::module_& module);

// Adds the Checkpoint and PendingCheckpoint classes. Checkpoint.client is added with the client.
nanobind::class_<Checkpoint> bind_checkpoints(nanobind::module_& module);

}  // namespace embank::python
