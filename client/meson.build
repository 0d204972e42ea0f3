client_include = include_directories('include')

client_lib = static_library(
  'embank-client',
  'routing/by_node.cpp',
  'checkpoint.cpp',
  'transport/checkpoint_transport.cpp',
  'session/client_state.cpp',
  'routing/cluster_calls.cpp',
  'transport/connection.cpp',
  'device/device_groups.cpp',
  'device/device_pull.cpp',
  'transport/dialer.cpp',
  'draft.cpp',
  'routing/node_calls.cpp',
  'feature_groups.cpp',
  'gradient_sums.cpp',
  'jobs.cpp',
  'session/known_tables.cpp',
  'session/own_lrs.cpp',
  'loading/load.cpp',
  'loading/table_stream.cpp',
  'pull.cpp',
  'push.cpp',
  'session/push_queue.cpp',
  'retargeting.cpp',
  'routing/router.cpp',
  'transport/awaited.cpp',
  'transport/rpc_calls.cpp',
  'transport/rpc_client.cpp',
  'transport/rpc_transport.cpp',
  'session/session.cpp',
  'routing/prepare_phase.cpp',
  'status.cpp',
  'store.cpp',
  'summed_gradient.cpp',
  'table.cpp',
  'session/usage_record.cpp',
  'transport/watchdog.cpp',
  include_directories: client_include,
  dependencies: [net, storage],
)

client = declare_dependency(
  link_with: client_lib,
  include_directories: client_include,
  dependencies: [net, storage],
)

# What C++ programs link against. It needs no CAF.
client_shared = shared_library(
  'embank',
  link_whole: [client_lib, net_lib, schemas_lib, storage_lib, core_lib, plain_core_lib],
  dependencies: [capnp_rpc, openssl, highway, threads],
  version: meson.project_version(),
  install: true,
)

install_subdir('include/embank', install_dir: get_option('includedir'), install_tag: 'devel')

import('pkgconfig').generate(
  name: 'embank',
  description: 'The C++20 client of the embank embedding store',
  libraries: ['-L${libdir}', '-lembank', '-pthread'],
)
