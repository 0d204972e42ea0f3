core_include = include_directories('include')

# The part that needs no library, and so all that gpu/ may link.
plain_core_lib = static_library(
  'embank-plain-core',
  plain_base_sources,
  'kernels/distinct.cpp',
  'kernels/hash.cpp',
  'kernels/row_format.cpp',
  'model/spec.cpp',
  'kernels/update_rule.cpp',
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

core_lib = static_library(
  'embank-core',
  base_sources,
  'model/access.cpp',
  'model/address.cpp',
  'model/change.cpp',
  'model/cluster_map.cpp',
  'kernels/id_kernels.cpp',
  'kernels/matrix_kernels.cpp',
  'model/marks.cpp',
  'model/options.cpp',
  'model/reads.cpp',
  'model/requests.cpp',
  'model/routing.cpp',
  'kernels/row_kernels.cpp',
  'model/spec_changes.cpp',
  'model/spec_json.cpp',
  'model/spec_rules.cpp',
  'training/adoption.cpp',
  'training/hyperparameters.cpp',
  dependencies: [plain_core, highway, json, xxhash_headers],
  # Highway's files include themselves, once for each instruction set.
  override_options: ['unity=off'],
)

core = declare_dependency(link_with: core_lib, dependencies: [plain_core, json])

install_subdir('include/embank', install_dir: get_option('includedir'), install_tag: 'devel')
