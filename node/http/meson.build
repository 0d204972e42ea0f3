http_front = declare_dependency(
  link_with: static_library('embank-http-front', 'http_front.cpp', dependencies: client),
)
