# The RowStore suite. It needs no library, so that scripts/gpu-check can build it.
row_store_cases = custom_target(
  input: files('cases_to_cpp.py', '../cases/optimizers.json', '../cases/pooling.json'),
  output: 'cases.cpp',
  command: [import('python').find_installation(), '@INPUT@', '@OUTPUT@'],
)

row_store_suite = declare_dependency(
  link_whole: static_library(
    'row-store-suite',
    'row_store_test.cpp',
    row_store_cases,
    dependencies: [plain_core, doctest],
    override_options: unoptimized,
  ),
  dependencies: [plain_core, doctest],
)
