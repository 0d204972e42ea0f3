gpu_host_sources = files(
  'gpu.cpp',
  'gpu_batch.cpp',
  'gpu_row_store.cpp',
  'gpus.cpp',
  'reference_table.cpp',
  'runtime.cpp',
  'self_check.cpp',
  'table_memory.cpp',
  'transfer.cpp',
  'work_queue.cpp',
)

cuda_option = get_option('cuda')
toolkit = {}
why_not = 'it is turned off'
if not cuda_option.disabled()
  search = run_command(find_program('find_toolkit.sh'), cxx.cmd_array()[-1], check: false)
  why_not = search.stderr().strip()
  if search.returncode() == 0
    paths = search.stdout().strip().split('\n')
    toolkit = {'nvcc': paths[0], 'include': paths[1], 'lib': paths[2]}
  endif
endif
has_cuda = toolkit != {}
assert(has_cuda or (whole and not cuda_option.enabled()), 'CUDA is needed, but ' + why_not)
summary('GPU shards', has_cuda ? 'built with ' + toolkit['nvcc'] : 'not built: ' + why_not)

if not has_cuda
  if not cuda_option.disabled()
    warning('Building for the CPU only: ' + why_not)
  endif
  gpu = declare_dependency(
    link_with: static_library('embank-gpu', 'absent.cpp', dependencies: plain_core),
    dependencies: plain_core,
  )
  subdir_done()
endif

# The driver compiles the PTX of the last architecture for any later GPU.
architectures = get_option('one_cuda_architecture') ? ['-gencode=arch=compute_80,code=[sm_80,compute_80]'] : [
  '-gencode=arch=compute_80,code=sm_80',
  '-gencode=arch=compute_90,code=[sm_90,compute_90]',
]

nvcc_command = [
  toolkit['nvcc'],
  '-ccbin=' + cxx.cmd_array()[-1],
  '-std=c++20',
  '-O3',
  '-Xcompiler=-fPIC',
  '--expt-relaxed-constexpr',
  # The same bits as the CPU.
  '--fmad=false',
  architectures,
  '-I' + meson.project_source_root(),
  '-I' + meson.project_source_root() / 'base/include',
  '-I' + meson.project_source_root() / 'core/include',
]

checked = get_option('tests') or not whole
kernel_objects = []
foreach name : ['device_wide', 'duplicates', 'gather', 'index', 'sums', 'update']
  flags = []
  if checked and name != 'device_wide'
    flags = ['-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error']
  endif
  if not whole
    flags += '-lineinfo'
  endif
  kernel_objects += custom_target(
    input: 'kernels' / name + '.cu',
    output: name + '.o',
    depfile: name + '.d',
    command: [nvcc_command, flags, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
endforeach

# Static, so that the same program starts on a machine with no driver.
cuda_runtime = declare_dependency(
  compile_args: toolkit['include'] == '/usr/include' ? [] : ['-isystem' + toolkit['include']],
  dependencies: [
    cxx.find_library('cudart_static', dirs: toolkit['lib'], static: true),
    cxx.find_library('dl'),
    cxx.find_library('rt'),
  ],
)

gpu_lib = static_library(
  'embank-gpu',
  gpu_host_sources,
  kernel_objects,
  dependencies: [plain_core, cuda_runtime],
)

gpu = declare_dependency(link_with: gpu_lib, dependencies: plain_core)
