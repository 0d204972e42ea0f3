toml = dependency('tomlplusplus', not_found_message: missing)
cli11 = dependency('CLI11', not_found_message: missing)
spdlog = dependency('spdlog', not_found_message: missing)

# A store inside a program needs this much of a node.
local_store_lib = static_library(
  'embank-local-store',
  'config/access_config.cpp',
  'config/cluster_config.cpp',
  'config/config.cpp',
  'config/config_advice.cpp',
  'config/config_text.cpp',
  'embedded/local_store.cpp',
  'config/toml_file.cpp',
  dependencies: [actors, client, toml],
)

local_store = declare_dependency(link_with: local_store_lib, dependencies: [actors, client])

# `embank copy`, which the Python package also runs, for URLs.
copy_command = declare_dependency(
  link_with: static_library(
    'embank-copy',
    'copy/copy_command.cpp',
    'copy/copy_source.cpp',
    dependencies: client,
  ),
  dependencies: client,
)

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
  'serving/answers.cpp',
  'serving/checkpoint_reads.cpp',
  'serving/followed_folder.cpp',
  'serving/overlay.cpp',
  'serving/serving_store.cpp',
  'serving/served_version.cpp',
  'serving/table_update.cpp',
  'serving/checkpoint_watcher.cpp',
  'serving/version_loader.cpp',
  dependencies: machines,
)

rpc_server_lib = static_library(
  'embank-rpc-server',
  'dispatch/call_costs.cpp',
  'dispatch/caller.cpp',
  'dispatch/dispatcher.cpp',
  'dispatch/relay.cpp',
  'dispatch/relay_threads.cpp',
  'rpc/client_connection.cpp',
  'rpc/connection_group.cpp',
  'rpc/connection_list.cpp',
  'rpc/gathered.cpp',
  'rpc/open_questions.cpp',
  'rpc/rpc_server.cpp',
  'rpc/rpc_service.cpp',
  'rpc/serving_thread.cpp',
  'peer/peer_gate.cpp',
  'peer/peer_proof.cpp',
  dependencies: [machines, client],
)

rpc_server = declare_dependency(link_with: rpc_server_lib, dependencies: [machines, client])

subdir('http')

command_lib = static_library(
  'embank-command',
  'cli/checkpoint_commands.cpp',
  'cli/copy_terminal.cpp',
  'servers.cpp',
  'logging.cpp',
  'cli/main.cpp',
  'process.cpp',
  'cli/progress_line.cpp',
  'serve.cpp',
  'cli/status_report.cpp',
  cpp_args: '-DEMBANK_VERSION="@0@"'.format(meson.project_version()),
  dependencies: [local_store, cli11, spdlog],
)

command = declare_dependency(
  link_whole: [command_lib, follower_lib],
  dependencies: [copy_command, local_store, peer_link, rpc_server, status_server, spdlog],
)

embank_binary = executable(
  'embank',
  dependencies: [command, gpu],
  install: true,
  # In a wheel it lies inside the package, whose `embank` command runs it.
  install_dir: python.found() ? python.get_install_dir() / 'embank/bin' : get_option('bindir'),
  install_tag: python.found() ? 'python-runtime' : 'runtime',
)
