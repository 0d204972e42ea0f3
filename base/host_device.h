#pragma once

// Marks the arithmetic that a CUDA compiler would build for both host and device.
#if defined(__CUDACC__)
#define EMBANK_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define EMBANK_HOST_DEVICE inline __attribute__((always_inline))
#endif
