base_include = include_directories('include')

# The files that need no library, so that gpu/ can be built with nothing but CUDA.
plain_base_sources = files('array.cpp', 'pages.cpp', 'text.cpp', 'wall_time.cpp')

base_sources = files('checksum.cpp', 'limits.cpp', 'parallel.cpp', 'poller.cpp', 'thread_pool.cpp')

if whole
  install_subdir('include/embank', install_dir: get_option('includedir'), install_tag: 'devel')
endif
