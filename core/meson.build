core_include = include_directories('include')

# The part that needs no library, and so all that gpu/ may link.
plain_core_lib = static_library(
  'embank-plain-core',
  files(
    'array.cpp',
    'distinct.cpp',
    'hash.cpp',
    'pages.cpp',
    'row_format.cpp',
    'spec.cpp',
    'text.cpp',
    'update_rule.cpp',
    'wall_time.cpp',
  ),
  include_directories: [root_include, core_include],
  dependencies: threads,
)

plain_core = declare_dependency(
  link_with: plain_core_lib,
  include_directories: [root_include, core_include],
  dependencies: threads,
)

if not whole
  subdir_done()
endif

core_lib = static_library(
  'embank-core',
  files(
    'access.cpp',
    'address.cpp',
    'cgroup.cpp',
    'checksum.cpp',
    'cpu.cpp',
    'id_kernels.cpp',
    'local_path.cpp',
    'matrix_kernels.cpp',
    'memory_limit.cpp',
    'options.cpp',
    'parallel.cpp',
    'poller.cpp',
    'requests.cpp',
    'routing.cpp',
    'row_kernels.cpp',
    'settings.cpp',
    'spec_json.cpp',
    'spec_rules.cpp',
  ),
  dependencies: [plain_core, highway, json, xxhash_headers],
  # Highway's files include themselves, once for each instruction set.
  override_options: ['unity=off'],
)

core = declare_dependency(link_with: core_lib, dependencies: [plain_core, json])

install_subdir('include/embank', install_dir: get_option('includedir'), install_tag: 'devel')
