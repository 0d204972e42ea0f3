toml = dependency('tomlplusplus', not_found_message: missing)
cli11 = dependency('CLI11', not_found_message: missing)
spdlog = dependency('spdlog', not_found_message: missing)

# A store inside a program needs this much of a node.
local_store_lib = static_library(
  'embank-local-store',
  files('cluster_config.cpp', 'config.cpp', 'local_store.cpp', 'toml_file.cpp'),
  dependencies: [actors, client, toml],
)

local_store = declare_dependency(link_with: local_store_lib, dependencies: [actors, client])

# Without its C++ annotation the schema imports nothing, so any client can load it as it is.
cxx_annotation = '''using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("embank::schema");

'''
schema_text = configure_file(
  input: 'schema_text.h.in',
  output: 'schema_text.h',
  configuration: {'SCHEMA': import('fs').read(schema_file[0]).replace(cxx_annotation, '')},
)

follower_lib = static_library(
  'embank-follower',
  files(
    'follower/answers.cpp',
    'follower/followed_folder.cpp',
    'follower/overlay.cpp',
    'follower/replica.cpp',
    'follower/served_version.cpp',
    'follower/table_update.cpp',
    'follower/tracker.cpp',
    'follower/version_loader.cpp',
  ),
  dependencies: machines,
)

command_lib = static_library(
  'embank-command',
  files(
    'checkpoint_commands.cpp',
    'client_link.cpp',
    'main.cpp',
    'progress_line.cpp',
    'relay.cpp',
    'rpc_front.cpp',
    'rpc_service.cpp',
    'serve.cpp',
    'status_report.cpp',
  ),
  cpp_args: '-DEMBANK_VERSION="@0@"'.format(meson.project_version()),
  dependencies: [local_store, cli11, spdlog],
)

command = declare_dependency(
  link_whole: [command_lib, follower_lib],
  dependencies: [local_store, peer_link, spdlog],
)

embank_binary = executable(
  'embank',
  dependencies: [command, gpu],
  install: true,
  # In a wheel it lies inside the package, whose `embank` command runs it.
  install_dir: python.found() ? python.get_install_dir() / 'embank/bin' : get_option('bindir'),
  install_tag: python.found() ? 'python-runtime' : 'runtime',
)
