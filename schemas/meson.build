capnp_rpc = dependency('capnp-rpc', not_found_message: missing)
capnp = find_program('capnp')
compile_schema = [capnp, 'compile', '--src-prefix=@CURRENT_SOURCE_DIR@', '-oc++:@OUTDIR@', '@INPUT@']

schema_file = files('embank.capnp')
schema_code = custom_target(
  input: schema_file,
  output: ['embank.capnp.c++', 'embank.capnp.h'],
  command: compile_schema,
)

schemas_lib = static_library(
  'embank-schemas',
  files('job_wire.cpp', 'splitting.cpp', 'wire.cpp'),
  schema_code,
  dependencies: [core, capnp_rpc],
  override_options: ['unity=off'],
)

schemas = declare_dependency(
  link_with: schemas_lib,
  sources: schema_code[1],
  dependencies: [core, capnp_rpc],
)

peer_code = custom_target(
  input: 'peer.capnp',
  output: ['peer.capnp.c++', 'peer.capnp.h'],
  command: compile_schema,
)

install_data(schema_file, install_dir: get_option('includedir') / 'embank', install_tag: 'devel')
