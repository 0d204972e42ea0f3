openssl = dependency('openssl', version: '>=3.0', not_found_message: missing)

net_lib = static_library(
  'embank-net',
  'channel.cpp',
  'channel_stream.cpp',
  'framing.cpp',
  'listening.cpp',
  'message_stream.cpp',
  'not_inherited.cpp',
  'polling_port.cpp',
  'shared_memory.cpp',
  'socket.cpp',
  'tls.cpp',
  'tls_channel.cpp',
  'token_proof.cpp',
  dependencies: [schemas, openssl],
)

net = declare_dependency(link_with: net_lib, dependencies: [schemas, openssl])
