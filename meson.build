project(
  'embank',
  'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.0',
  default_options: [
    'cpp_std=c++20',
    'buildtype=release',
    'warning_level=2',
    # Files are compiled in groups, so that headers are read less often.
    'unity=on',
    'unity_size=10',
  ],
)

cxx = meson.get_compiler('cpp')

add_project_arguments(
  # Every instruction set must give the same bits, so no multiply and add may be fused.
  '-ffp-contract=off',
  '-fno-math-errno',
  # Lets calls within a library be inlined, although it is position-independent.
  '-fno-semantic-interposition',
  # Designated initializers leave the other fields at their defaults, on purpose.
  '-Wno-missing-field-initializers',
  # The arithmetic needs vectors of a fixed size. SSSE3 would only cost build time.
  '-DHWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)',
  language: 'cpp',
)

if cxx.get_id() == 'gcc'
  # Both fire on correct code once files are compiled in groups.
  add_project_arguments('-Wno-maybe-uninitialized', '-Wno-subobject-linkage', language: 'cpp')
endif

if get_option('fuzz')
  add_project_arguments(
    '-fsanitize=fuzzer-no-link',
    '-fsanitize-coverage-ignorelist=' + meson.project_source_root() / 'tests/fuzz/not_ours.txt',
    '-DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION',
    # Clang needs minutes to sanitize the kernels of all instruction sets.
    '-DHWY_COMPILE_ONLY_SCALAR',
    '-include' + meson.project_source_root() / 'scripts/kj_for_clang.h',
    language: 'cpp',
  )
endif

assert(host_machine.endian() == 'little', 'embank sends numbers as they lie in memory')

threads = dependency('threads')
root_include = include_directories('.')

# A machine that only tests its GPU needs none of our libraries.
whole = not get_option('gpu_only')
if whole
  missing = 'Run scripts/setup packages: it installs what the build needs on Debian.'
  highway = dependency('libhwy', not_found_message: missing)
  json = dependency('nlohmann_json', not_found_message: missing)
  xxhash_headers = dependency('libxxhash', not_found_message: missing).partial_dependency(
    compile_args: true,
  )
endif

subdir('base')
subdir('core')
subdir('gpu')
if not whole
  subdir('tests')
  subdir('bench')
  subdir_done()
endif

python = import('python').find_installation(pure: false, required: get_option('python'))

subdir('storage')
subdir('schemas')
subdir('actors')
subdir('net')
subdir('client')
subdir('node')
if python.found()
  subdir('python')
endif
if get_option('tests')
  subdir('tests')
  subdir('bench')
endif
