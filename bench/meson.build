executable(
  'gpu-bench',
  'gpu_rows.cpp',
  dependencies: whole ? emulated_gpu : [gpu, cuda_runtime],
)

if whole
  # The map gets vector instructions for its square roots, as embank has.
  executable('calls-bench', 'cpp_calls.cpp', dependencies: client, cpp_args: '-fno-math-errno')
  executable('lead-bench', 'lead_rate.cpp', dependencies: [local_store, peer_link, rpc_server, gpu])
endif
