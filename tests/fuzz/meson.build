# scripts/fuzz builds it. In other builds it is here only so that clang-tidy finds its sources.
executable(
  'fuzzer',
  files(
    'archive.cpp',
    'checkpoint_target.cpp',
    'config_target.cpp',
    'log_target.cpp',
    'main.cpp',
    'manifest_target.cpp',
    'mutations.cpp',
    'request_target.cpp',
    'rpc_messages.cpp',
    'sealing.cpp',
    'threadless_node.cpp',
    'workloads.cpp',
    '../support/memory_files.cpp',
  ),
  dependencies: [local_store, rpc_server, gpu],
  link_with: follower_lib,
  link_args: '-fsanitize=fuzzer',
  override_options: get_option('fuzz') ? ['unity=off'] : ['unity_size=20'],
  build_by_default: false,
)
