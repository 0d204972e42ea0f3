core_include = include_directories('include')

core_lib = static_library(
  'embank-core',
  files(
    'address.cpp',
    'array.cpp',
    'cpu.cpp',
    'distinct.cpp',
    'hash.cpp',
    'matrix_kernels.cpp',
    'options.cpp',
    'pages.cpp',
    'requests.cpp',
    'routing.cpp',
    'row_format.cpp',
    'row_kernels.cpp',
    'spec_json.cpp',
    'spec_rules.cpp',
    'text.cpp',
    'update_rule.cpp',
  ),
  include_directories: [root_include, core_include],
  dependencies: [highway, json, xxhash_headers, threads],
)

core = declare_dependency(
  link_with: core_lib,
  include_directories: [root_include, core_include],
  dependencies: [json, threads],
)

install_subdir('include/embank', install_dir: get_option('includedir'), install_tag: 'devel')
