# A group of their own, so that a change to a shard recompiles little.
shards_lib = static_library(
  'embank-shards',
  files(
    'dense_shard.cpp',
    'gradients.cpp',
    'removed_ids.cpp',
    'shard.cpp',
    'shard_room.cpp',
    'shard_snapshot.cpp',
    'shard_succession.cpp',
  ),
  dependencies: storage,
)

# The state machines need no CAF, so they are tested, and sanitized, without it.
machines_lib = static_library(
  'embank-machines',
  files(
    'catalog.cpp',
    'catalog_limits.cpp',
    'change_plan.cpp',
    'checkpoint_jobs.cpp',
    'checkpoint_writer.cpp',
    'checkpointer.cpp',
    'consent.cpp',
    'coordinator.cpp',
    'coordinator_disk.cpp',
    'coordinator_lead.cpp',
    'coordinator_member.cpp',
    'coordinator_parts.cpp',
    'coordinator_storage.cpp',
    'lead.cpp',
    'lead_manifest.cpp',
    'loader.cpp',
    'log_keeper.cpp',
    'log_replay.cpp',
    'node_devices.cpp',
    'peer_messages.cpp',
    'recovery.cpp',
    'retry_records.cpp',
    'roster.cpp',
    'staged_parts.cpp',
    'store_state.cpp',
  ),
  link_whole: shards_lib,
  dependencies: storage,
)

machines = declare_dependency(link_with: machines_lib, dependencies: storage)

# CAF has no pkg-config file.
caf = cxx.find_library('caf_core', has_headers: 'caf/config.hpp', required: false)
assert(caf.found(), 'CAF 0.17 (libcaf-dev) was not found. ' + missing)

actors_lib = static_library(
  'embank-actors',
  files(
    'coordinator_actor.cpp',
    'disk_watch.cpp',
    'engine.cpp',
    'shard_actor.cpp',
    'storage_actors.cpp',
    'supervisor.cpp',
  ),
  dependencies: [machines, caf],
)

# A program adds `gpu`, or the tests' emulation of it.
actors = declare_dependency(link_with: actors_lib, dependencies: machines)

caf_io = cxx.find_library('caf_io', required: false)
assert(caf_io.found(), 'The network module of CAF (libcaf-dev) was not found. ' + missing)

# Only a node of a cluster needs it.
peer_link = declare_dependency(
  link_with: static_library('embank-peer-link', 'peer_link.cpp', dependencies: [actors, caf, caf_io]),
)
