storage_lib = static_library(
  'embank-storage',
  files('block_array.cpp', 'dense_parameter.cpp', 'host_row_store.cpp', 'id_index.cpp'),
  dependencies: core,
)

storage = declare_dependency(link_with: storage_lib, dependencies: core)
