on_any_gpu = files('batch_test.cpp', 'gpu_backend.cpp')

if not whole
  executable('gpu-tests', on_any_gpu, dependencies: [row_store_suite, gpu, cuda_runtime])
  subdir_done()
endif

emulation_headers = declare_dependency(
  include_directories: include_directories('emulation/include'),
  dependencies: plain_core,
)

emulated_kernels_lib = static_library(
  'embank-emulated-kernels',
  'emulation/kernels.cpp',
  cpp_args: ['-Wno-unknown-pragmas'] + (
    # For the hooks in emulation/races.cpp. TSan's own library is not linked.
    sanitized ? [] : ['-fsanitize=thread', '--param=tsan-instrument-func-entry-exit=0']
  ),
  dependencies: emulation_headers,
  override_options: ['optimization=' + (sanitized ? '1' : '2'), 'unity=off'],
)

emulation_lib = static_library(
  'embank-emulation',
  gpu_host_sources,
  files(
    'emulation/blocks.cpp',
    'emulation/device_wide.cpp',
    'emulation/memory.cpp',
    'emulation/races.cpp',
    'emulation/runtime.cpp',
  ),
  dependencies: [emulation_headers, dependency('boost', modules: 'context')],
  override_options: lightly_optimized,
)

# Takes the place of `gpu`.
emulated_gpu = declare_dependency(
  link_with: [emulation_lib, emulated_kernels_lib],
  dependencies: emulation_headers,
)

executable(
  'gpu-tests',
  on_any_gpu,
  'faults_test.cpp',
  dependencies: [row_store_suite, emulated_gpu],
  override_options: unoptimized,
)

executable(
  'gpu-store-tests',
  'store_test.cpp',
  '../actors/rewrite_test.cpp',
  cpp_args: '-DEMBANK_ON_EMULATED_GPU',
  dependencies: [doctest, local_store, emulated_gpu],
  override_options: unoptimized,
)

# For `pytest --gpu=emulated:BUILD`.
executable('embank', dependencies: [command, emulated_gpu])

if python.found()
  python.extension_module('_native', objects: binding_objects, dependencies: [bindings, emulated_gpu])
endif
