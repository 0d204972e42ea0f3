#pragma once

#include <nanobind/nanobind.h>

#include "embank/client.h"

namespace embank::python {

// id, version, path, bytes, full, automatic, created
nanobind::tuple info_tuple(const CheckpointInfo& info);

Extra extra_of(const nanobind::dict& given);

// Adds the Checkpoint and PendingCheckpoint classes. Checkpoint.client is added with the client.
nanobind::class_<Checkpoint> bind_checkpoints(nanobind::module_& module);

}  // namespace embank::python
