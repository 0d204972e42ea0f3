core_include = include_directories('include')

# The part that needs no library, and so all that gpu/ may link.
plain_core_lib = static_library(
  'embank-plain-core',
  plain_base_sources,
  'kernels/distinct.cpp',
  'kernels/hash.cpp',
  'kernels/row_format.cpp',
  'kernels/update_rule.cpp',
  'specs/spec.cpp',
  include_directories: [root_include, base_include, core_include],
  dependencies: threads,
)

plain_core = declare_dependency(
  link_with: plain_core_lib,
  include_directories: [root_include, base_include, core_include],
  dependencies: threads,
)

if not whole
  subdir_done()
endif

avx2_checksum_lib = static_library(
  'embank-avx2-checksum',
  '../base/checksum_avx2.cpp',
  cpp_args: host_machine.cpu_family() == 'x86_64' ? ['-mavx2'] : [],
  include_directories: root_include,
  dependencies: xxhash_headers,
)

core_lib = static_library(
  'embank-core',
  base_sources,
  'cluster/address.cpp',
  'cluster/cluster_map.cpp',
  'cluster/routing.cpp',
  'kernels/id_kernels.cpp',
  'kernels/matrix_kernels.cpp',
  'kernels/row_kernels.cpp',
  'model/access.cpp',
  'model/marks.cpp',
  'requests/change.cpp',
  'requests/reads.cpp',
  'requests/requests.cpp',
  'specs/options.cpp',
  'specs/spec_changes.cpp',
  'specs/spec_json.cpp',
  'specs/spec_rules.cpp',
  'training/adoption.cpp',
  'training/hyperparameters.cpp',
  dependencies: [plain_core, highway, json, xxhash_headers],
  link_whole: avx2_checksum_lib,
  # Highway's files include themselves, once for each instruction set.
  override_options: ['unity=off'],
)

core = declare_dependency(link_with: core_lib, dependencies: [plain_core, json])

install_subdir('include/embank', install_dir: get_option('includedir'), install_tag: 'devel')
