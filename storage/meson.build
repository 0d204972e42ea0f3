storage_lib = static_library(
  'embank-storage',
  files(
    'block_array.cpp',
    'checkpoint_builder.cpp',
    'checkpoint_chain.cpp',
    'checkpoint_folder.cpp',
    'checkpoint_table.cpp',
    'dense_parameter.cpp',
    'expiry_wheel.cpp',
    'file_system.cpp',
    'host_row_store.cpp',
    'id_index.cpp',
    'leaving_order.cpp',
    'local_file_system.cpp',
    'log_ahead.cpp',
    'log_records.cpp',
    'log_segment.cpp',
    'manifest.cpp',
    'publishing.cpp',
    'retention.cpp',
    'row_checks.cpp',
    'row_files.cpp',
    'tensor_file.cpp',
  ),
  dependencies: core,
)

storage = declare_dependency(link_with: storage_lib, dependencies: core)
