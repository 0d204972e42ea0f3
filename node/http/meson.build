# dependency('boost') finds nothing unless a compiled Boost library is installed too.
assert(cxx.has_header('boost/beast.hpp'), 'Boost (libboost-dev) was not found. ' + missing)

content_types = {
  'html': 'text/html; charset=utf-8',
  'css': 'text/css; charset=utf-8',
  'js': 'text/javascript; charset=utf-8',
  'svg': 'image/svg+xml',
}
page_entries = ''
foreach name : [
  'index.html',
  'icon.svg',
  'page.css',
  'page.js',
  'dom.js',
  'format.js',
  'plot.js',
  'store.js',
  'tables.js',
  'traffic.js',
]
  page_entries += '    PageFile{"/@0@", "@1@", R"embank('.format(
    name == 'index.html' ? '' : name,
    content_types[name.split('.')[-1]],
  )
  page_entries += import('fs').read('page' / name) + ')embank"},\n'
endforeach
configure_file(
  input: 'page_files.h.in',
  output: 'page_files.h',
  configuration: {'FILES': page_entries},
)

# A library of its own, because Beast takes long to compile.
http_server_lib = static_library(
  'embank-http-server',
  'server.cpp',
  cpp_args: '-DBOOST_BEAST_USE_STD_STRING_VIEW',
  dependencies: client,
)

status_server_lib = static_library(
  'embank-status-server',
  'gate.cpp',
  'status_server.cpp',
  'status_source.cpp',
  'metrics.cpp',
  'page_data.cpp',
  'slow_route.cpp',
  cpp_args: '-DEMBANK_VERSION="@0@"'.format(meson.project_version()),
  link_whole: http_server_lib,
  dependencies: local_store,
)

status_server = declare_dependency(link_with: status_server_lib, dependencies: local_store)
