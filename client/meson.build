openssl = dependency('openssl', version: '>=3.0', not_found_message: missing)
kj_tls = cxx.find_library('kj-tls')

client_include = include_directories('include')

client_lib = static_library(
  'embank-client',
  files(
    'by_node.cpp',
    'checkpoint.cpp',
    'checkpoint_transport.cpp',
    'client_state.cpp',
    'cluster_calls.cpp',
    'connection.cpp',
    'credentials.cpp',
    'device_groups.cpp',
    'device_pull.cpp',
    'dialer.cpp',
    'fan_out.cpp',
    'feature_groups.cpp',
    'gradient_sums.cpp',
    'known_tables.cpp',
    'node_checkpoints.cpp',
    'pull.cpp',
    'push.cpp',
    'push_queue.cpp',
    'router.cpp',
    'rpc_calls.cpp',
    'rpc_transport.cpp',
    'session.cpp',
    'socket.cpp',
    'staging.cpp',
    'status.cpp',
    'store.cpp',
    'table.cpp',
    'tls.cpp',
    'tls_setup.cpp',
    'token_proof.cpp',
    'watchdog.cpp',
  ),
  include_directories: client_include,
  dependencies: [schemas, storage, openssl],
)

client = declare_dependency(
  link_with: client_lib,
  include_directories: client_include,
  dependencies: [schemas, storage, kj_tls, openssl],
)

# What C++ programs link against. It needs no CAF.
client_shared = shared_library(
  'embank',
  link_whole: [client_lib, schemas_lib, storage_lib, core_lib, plain_core_lib],
  dependencies: [capnp_rpc, kj_tls, openssl, highway, threads],
  version: meson.project_version(),
  install: true,
)

install_subdir('include/embank', install_dir: get_option('includedir'), install_tag: 'devel')

import('pkgconfig').generate(
  name: 'embank',
  description: 'The C++20 client of the embank embedding store',
  libraries: ['-L${libdir}', '-lembank', '-pthread'],
)
