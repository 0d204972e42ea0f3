# The state machines need no CAF, so they are tested, and sanitized, without it.
machines_lib = static_library(
  'embank-machines',
  files(
    'catalog.cpp',
    'change_plan.cpp',
    'checkpoint_jobs.cpp',
    'checkpoint_writer.cpp',
    'coordinator.cpp',
    'coordinator_storage.cpp',
    'dense_shard.cpp',
    'gradients.cpp',
    'lead.cpp',
    'lead_manifest.cpp',
    'log_keeper.cpp',
    'retry_records.cpp',
    'shard.cpp',
    'shard_snapshot.cpp',
  ),
  dependencies: storage,
)

machines = declare_dependency(link_with: machines_lib, dependencies: storage)

# CAF has no pkg-config file.
caf = cxx.find_library('caf_core', has_headers: 'caf/config.hpp', required: false)
assert(caf.found(), 'CAF 0.17 (libcaf-dev) was not found. ' + missing)

actors_lib = static_library(
  'embank-actors',
  files(
    'checkpointer.cpp',
    'coordinator_actor.cpp',
    'engine.cpp',
    'loader.cpp',
    'node_devices.cpp',
    'recovery.cpp',
    'shard_actor.cpp',
    'storage_actors.cpp',
    'store_state.cpp',
  ),
  dependencies: [machines, caf],
)

# A program adds `gpu`, or the tests' emulation of it.
actors = declare_dependency(link_with: actors_lib, dependencies: machines)
