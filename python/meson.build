nanobind_root = run_command(
  python,
  '-c',
  'import nanobind, os; print(os.path.dirname(nanobind.include_dir()))',
  check: true,
).stdout().strip()

# As flags, because meson refuses include folders inside the source tree, where a venv may lie.
nanobind_headers = declare_dependency(
  compile_args: [
    '-isystem' + nanobind_root / 'include',
    '-isystem' + nanobind_root / 'ext/robin_map/include',
    '-DNDEBUG',
    '-DNB_COMPACT_ASSERTIONS',
  ],
  dependencies: python.dependency(),
)

nanobind_lib = static_library(
  'nanobind',
  nanobind_root / 'src/nb_combined.cpp',
  cpp_args: '-fno-strict-aliasing',
  dependencies: nanobind_headers,
  gnu_symbol_visibility: 'hidden',
  override_options: ['warning_level=0', 'unity=off'],
)

# The module loads these copies of Cap'n Proto. The script says why.
foreach library : ['kj', 'kj-async', 'capnp', 'capnp-rpc']
  name = 'lib@0@-@1@.so'.format(library, capnp_rpc.version())
  custom_target(
    input: capnp_rpc.get_variable('libdir') / name,
    output: name,
    command: [python, files('private_library.py'), '@INPUT@', '@OUTPUT@'],
    install: true,
    install_dir: python.get_install_dir() / 'embank/lib',
    install_tag: 'python-runtime',
  )
endforeach

bindings_lib = static_library(
  'embank-bindings',
  'native/builder.cpp',
  'native/checkpoints.cpp',
  'native/client.cpp',
  'native/copy.cpp',
  'native/exports.cpp',
  'native/jobs.cpp',
  'native/module.cpp',
  'native/sums.cpp',
  'native/texts.cpp',
  cpp_args: '-DEMBANK_VERSION="@0@"'.format(meson.project_version()),
  dependencies: [local_store, nanobind_headers],
  gnu_symbol_visibility: 'inlineshidden',
)

# As objects, because the module hides every symbol that comes from an archive.
binding_objects = bindings_lib.extract_all_objects(recursive: false)
bindings = declare_dependency(
  link_with: nanobind_lib,
  link_args: '-Wl,--exclude-libs,ALL',
  dependencies: [copy_command, local_store],
)

python.extension_module(
  '_native',
  objects: binding_objects,
  dependencies: [bindings, gpu],
  install_rpath: '$ORIGIN/lib',
  subdir: 'embank',
  install_tag: 'python-runtime',
  install: true,
)

# Excluded folders cannot be patterns, so each subpackage's cache is named.
list_caches = '''
import pathlib, sys
root = pathlib.Path(sys.argv[1])
for each in root.rglob("__init__.py"):
    print(each.relative_to(root).with_name("__pycache__"))
'''
caches = run_command(
  python,
  '-c',
  list_caches,
  meson.current_source_dir() / 'embank',
  check: true,
).stdout().split()

install_subdir(
  'embank',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: caches,
)
