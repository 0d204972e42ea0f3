# A library of its own, so that no state machine is compiled with Cap'n Proto's headers.
peer_messages_lib = static_library(
  'embank-peer-messages',
  ['cluster/peer_messages.cpp', peer_code],
  dependencies: [storage, dependency('capnp')],
  override_options: ['unity=off'],
)

# The state machines need no CAF, so they are tested, and sanitized, without it.
machines_lib = static_library(
  'embank-machines',
  'call_admission.cpp',
  'cluster/leader_role.cpp',
  'cluster/member_checkpoints.cpp',
  'cluster/member_rewrites.cpp',
  'cluster/member_role.cpp',
  'cluster/membership.cpp',
  'commit/catalog.cpp',
  'commit/change_plan.cpp',
  'commit/commit_pipeline.cpp',
  'commit/draft_owners.cpp',
  'commit/participant.cpp',
  'commit/prepared_parts.cpp',
  'commit/retry_records.cpp',
  'commit/rewrite_controller.cpp',
  'commit/rounds.cpp',
  'commit/sequencer.cpp',
  'commit/table_plan.cpp',
  'commit/writers.cpp',
  'coordinator.cpp',
  'durability/checkpoint_controller.cpp',
  'durability/checkpoint_jobs.cpp',
  'durability/checkpoint_writer.cpp',
  'durability/checkpointer.cpp',
  'durability/checkpointer_client.cpp',
  'durability/restore_controller.cpp',
  'durability/restore_guard.cpp',
  'durability/wal_client.cpp',
  'durability/wal_writer.cpp',
  'node_context.cpp',
  'node_state.cpp',
  'recovery/consent.cpp',
  'recovery/loader.cpp',
  'recovery/log_replay.cpp',
  'recovery/recovery.cpp',
  'recovery/table_layout.cpp',
  'rewrite/alter_checks.cpp',
  'rewrite/rewriter.cpp',
  'rewrite/row_moves.cpp',
  'rewrite/shard_alter.cpp',
  'rewrite/shard_merge.cpp',
  'rewrite/shard_rewrite.cpp',
  'rewrite/table_alter.cpp',
  'rewrite/table_merge.cpp',
  'rewrite/table_rewrite.cpp',
  'shard/dense_shard.cpp',
  'shard/gradients.cpp',
  'shard/node_devices.cpp',
  'shard/removed_ids.cpp',
  'shard/reservations.cpp',
  'shard/shard.cpp',
  'shard/shard_reads.cpp',
  'shard/shard_set.cpp',
  'shard/shard_snapshot.cpp',
  'shard/shard_succession.cpp',
  link_with: peer_messages_lib,
  dependencies: storage,
)

machines = declare_dependency(link_with: machines_lib, dependencies: storage)

# CAF has no pkg-config file.
caf = cxx.find_library('caf_core', has_headers: 'caf/config.hpp', required: false)
assert(caf.found(), 'CAF 0.17 (libcaf-dev) was not found. ' + missing)

actors_lib = static_library(
  'embank-actors',
  'caf/coordinator_actor.cpp',
  'durability/disk_watch.cpp',
  'caf/engine.cpp',
  'caf/supervisor.cpp',
  dependencies: [machines, caf],
)

# A program adds `gpu`, or the tests' emulation of it.
actors = declare_dependency(link_with: actors_lib, dependencies: machines)

caf_io = cxx.find_library('caf_io', required: false)
assert(caf_io.found(), 'The network module of CAF (libcaf-dev) was not found. ' + missing)

# Only a node of a cluster needs it.
peer_link = declare_dependency(
  link_with: static_library('embank-peer-link', 'caf/peer_link.cpp', dependencies: [actors, caf, caf_io]),
)
