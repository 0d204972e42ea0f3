executable(
  'gpu-bench',
  'gpu_rows.cpp',
  dependencies: whole ? emulated_gpu : [gpu, cuda_runtime],
)

if whole
  executable('lead-bench', 'lead_rate.cpp', dependencies: [local_store, peer_link, rpc_server, gpu])
endif
