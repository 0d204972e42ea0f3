sanitized = get_option('b_sanitize') not in ['', 'none']

# Optimizing doctest's macros takes far longer than running them, so tests are not optimized. The
# exception is test code that does much work of its own: the simulator, the sweeps, the emulation.
unoptimized = ['optimization=0']
lightly_optimized = sanitized ? [] : ['optimization=1']

doctest_headers = include_directories(whole ? [] : ['support/bare'])
doctest = declare_dependency(
  link_with: static_library(
    'doctest',
    'support/main.cpp',
    include_directories: doctest_headers,
    override_options: unoptimized,
  ),
  include_directories: doctest_headers,
)

subdir('storage')
subdir('gpu')
if not whole
  subdir_done()
endif

subdir('fuzz')

# Needs no CAF, so the sanitized build of it is quick.
unit_tests = executable(
  'unit-tests',
  files(
    'actors/sequencer_test.cpp',
    'actors/memory_limit_test.cpp',
    'actors/peer_messages_test.cpp',
    'actors/retention_test.cpp',
    'actors/rewrite_test.cpp',
    'actors/waiting_line_test.cpp',
    'core/arithmetic_test.cpp',
    'core/batches_test.cpp',
    'core/kernels_test.cpp',
    'core/system_test.cpp',
    'core/text_test.cpp',
    'schemas/splitting_test.cpp',
    'storage/host_backend.cpp',
    'storage/id_index_test.cpp',
    '../gpu/absent.cpp',
    '../gpu/reference_table.cpp',
  ),
  peer_code[1],
  dependencies: [row_store_suite, machines, schemas, highway],
  override_options: unoptimized,
)

simulation = executable(
  'simulation',
  files(
    'actors/cluster_restore_test.cpp',
    'actors/cluster_simulation_test.cpp',
    'actors/commit_test.cpp',
    'actors/forged_log_test.cpp',
    'actors/forged_commit_request_test.cpp',
    'actors/ledger.cpp',
    'actors/simulated_client.cpp',
    'actors/simulated_cluster.cpp',
    'actors/simulated_operator.cpp',
    'actors/simulated_threads.cpp',
    'actors/simulation_test.cpp',
    'actors/tables/model.cpp',
    'actors/tables/program.cpp',
    'actors/tables/table_simulation_test.cpp',
    'actors/tables/timeline.cpp',
    'support/queued_node.cpp',
    'storage/forged_checkpoint_test.cpp',
    'support/memory_files.cpp',
    '../client/routing/by_node.cpp',
    '../client/routing/cluster_calls.cpp',
    '../client/routing/node_calls.cpp',
    '../client/routing/prepare_phase.cpp',
    '../client/routing/router.cpp',
    '../client/session/session.cpp',
    '../client/session/usage_record.cpp',
    '../client/transport/awaited.cpp',
    '../gpu/absent.cpp',
  ),
  include_directories: client_include,
  dependencies: [doctest, machines, dependency('boost', modules: 'context')],
  override_options: lightly_optimized,
)

store_tests = executable(
  'store-tests',
  files(
    'client/store_test.cpp',
    'node/backup_folder_test.cpp',
    'node/dispatcher_test.cpp',
    'node/relay_threads_test.cpp',
    'node/durability_test.cpp',
    'node/open_questions_test.cpp',
    'node/toml_file_test.cpp',
    'support/memory_files.cpp',
  ),
  cpp_args: '-DEMBANK_BINARY="@0@"'.format(embank_binary.full_path()),
  dependencies: [doctest, local_store, rpc_server, gpu],
  override_options: lightly_optimized,
)

test('unit', unit_tests, timeout: 600)
test('simulation', simulation, timeout: 1200)
test('store', store_tests, depends: embank_binary, timeout: 600)
