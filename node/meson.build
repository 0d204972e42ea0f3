toml = dependency('tomlplusplus', not_found_message: missing)
cli11 = dependency('CLI11', not_found_message: missing)
spdlog = dependency('spdlog', not_found_message: missing)

# A store inside a program needs this much of a node.
local_store_lib = static_library(
  'embank-local-store',
  files(
    'access_config.cpp',
    'cluster_config.cpp',
    'config.cpp',
    'config_advice.cpp',
    'config_text.cpp',
    'local_store.cpp',
    'toml_file.cpp',
  ),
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

peer_gate = declare_dependency(
  link_with: static_library(
    'embank-peer-gate',
    files('listening.cpp', 'peer_gate.cpp', 'peer_proof.cpp'),
    dependencies: client,
  ),
  dependencies: client,
)

rpc_front_lib = static_library(
  'embank-rpc-front',
  files(
    'call_costs.cpp',
    'client_link.cpp',
    'gathered.cpp',
    'method_rights.cpp',
    'open_questions.cpp',
    'relay.cpp',
    'rpc_front.cpp',
    'rpc_service.cpp',
    'visit.cpp',
  ),
  dependencies: [machines, peer_gate],
)

rpc_front = declare_dependency(link_with: rpc_front_lib, dependencies: [machines, peer_gate])

subdir('http')

command_lib = static_library(
  'embank-command',
  files(
    'checkpoint_commands.cpp',
    'fronts.cpp',
    'logging.cpp',
    'lookout.cpp',
    'main.cpp',
    'process.cpp',
    'progress_line.cpp',
    'serve.cpp',
    'status_report.cpp',
  ),
  cpp_args: '-DEMBANK_VERSION="@0@"'.format(meson.project_version()),
  dependencies: [local_store, cli11, spdlog],
)

command = declare_dependency(
  link_whole: [command_lib, follower_lib],
  dependencies: [local_store, peer_link, rpc_front, http_front, spdlog],
)

embank_binary = executable(
  'embank',
  dependencies: [command, gpu],
  install: true,
  # In a wheel it lies inside the package, whose `embank` command runs it.
  install_dir: python.found() ? python.get_install_dir() / 'embank/bin' : get_option('bindir'),
  install_tag: python.found() ? 'python-runtime' : 'runtime',
)
