openssl = dependency('openssl', version: '>=3.0', not_found_message: missing)
kj_tls = cxx.find_library('kj-tls')

net_lib = static_library(
  'embank-net',
  'listening.cpp',
  'message_stream.cpp',
  'not_inherited.cpp',
  'socket.cpp',
  'tls.cpp',
  'token_proof.cpp',
  dependencies: [schemas, openssl],
)

net = declare_dependency(link_with: net_lib, dependencies: [schemas, kj_tls, openssl])
