// The parts of the module embank._native. python/embank/_native.pyi has its types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "embank/client.h"

// Python gets a CheckpointInfo as a tuple of its fields.
template <>
struct nanobind::detail::type_caster<embank::CheckpointInfo> {
  NB_TYPE_CASTER(embank::CheckpointInfo, const_name("tuple"))

  static handle from_cpp(const Value& info, rv_policy, cleanup_list*) {
    // A path need not be UTF-8.
    const object path = steal(PyUnicode_DecodeFSDefault(info.path.c_str()));
    list tags;
    for (const std::string& tag : info.tags) tags.append(tag);
    list saved;
    for (const auto& [origin, name, trained] : info.saved_tables) {
      saved.append(nanobind::make_tuple(origin, name, trained));
    }
    const bool is_save = info.purpose == embank::CheckpointPurpose::save;
    return nanobind::make_tuple(info.id, info.version, path, info.bytes, info.full, info.automatic,
                                info.created, tags, info.abandoned, is_save, saved, info.serial)
        .release();
  }
};

namespace embank::python {

Extra extra_of(const nanobind::dict& given);

// Adds the Client class, with `open` and `connect`.
void bind_client(nanobind::module_& module);

// Adds the values that tell jobs apart.
void bind_jobs(nanobind::module_& module);

// Adds the CheckpointBuilder class, through which imports write.
void bind_builder(nanobind::module_& module);

// Adds `sum_by_id`.
void bind_sums(nanobind::module_& module);

// Adds the loops of `hash_ids`.
void bind_texts(nanobind::module_& module);

// Adds `scan_parts`, through which exports read.
void bind_exports(nanobind::module_& module);

// Adds `copy` and `is_url`.
void bind_copy(nanobind::module_& module);

// Adds the Checkpoint and PendingCheckpoint classes. Checkpoint.client is added with the client.
nanobind::class_<Checkpoint> bind_checkpoints(nanobind::module_& module);

}  // namespace embank::python
