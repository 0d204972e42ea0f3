executable(
  'gpu-bench',
  'gpu_rows.cpp',
  dependencies: whole ? emulated_gpu : [gpu, cuda_runtime],
)
