// As much of CUDA as gpu/ uses, so that its source builds with the host's compiler and runs on the
// CPU. ../emulation.h says how it behaves.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>

// NOLINTBEGIN(clang-diagnostic-reserved-*, performance-no-int-to-ptr): these are CUDA's.
#define EMBANK_EMULATED_CUDA
#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one at a time.

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInsufficientDriver,
  cudaErrorNoDevice,
  cudaErrorNotReady,
  cudaErrorLaunchFailure,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };
enum {
  cudaEnableDefault = 0,
  cudaStreamNonBlocking = 1,
  cudaEventBlockingSync = 1,
  cudaEventDisableTiming = 2,
  cudaHostAllocMapped,
  cudaMemAllocationTypePinned,
  cudaMemLocationTypeDevice,
  cudaMemPoolAttrReleaseThreshold,
  cudaMemAccessFlagsProtReadWrite,
  cudaMemAccessFlagsProtNone,
  cudaDevAttrComputeCapabilityMajor,
};

using cudaStream_t = struct EmulatedStream*;
using cudaEvent_t = struct EmulatedEvent*;
using cudaMemPool_t = struct EmulatedPool*;
#define cudaStreamPerThread reinterpret_cast<cudaStream_t>(2)

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x;
  unsigned y;
};
struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};
struct cudaMemLocation {
  int type;
  int id;
};
struct cudaMemPoolProps {
  int allocType;
  cudaMemLocation location;
};
struct cudaMemAccessDesc {
  cudaMemLocation location;
  int flags;
};

const char* cudaGetErrorString(cudaError_t status);
inline cudaError_t cudaGetLastError() {
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, int,
                                             void*);
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return cudaSuccess;
}
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus*) {
  return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int device);
cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned flags);
cudaError_t cudaFreeHost(void* data);
cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total);
cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties);
cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool);
inline cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, int, void*) {
  return cudaSuccess;
}
inline cudaError_t cudaMemPoolSetAccess(cudaMemPool_t, const cudaMemAccessDesc*, std::size_t) {
  return cudaSuccess;
}
inline cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, std::size_t) {
  return cudaSuccess;
}
cudaError_t cudaMallocFromPoolAsync(void** data, std::size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream);
cudaError_t cudaFreeAsync(void* data, cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemcpyPeerAsync(void* to, int target, const void* from, int source,
                                std::size_t bytes, cudaStream_t stream);

namespace embank::emulation {

struct Position {
  dim3 thread;
  dim3 block;
  dim3 grid;
};
extern Position position;

cudaError_t launch(const cudaLaunchConfig_t& config, std::function<void()> thread);
void barrier();
// Waits for the lanes of `mask`, and gives the values of the whole warp.
const std::uint32_t* exchange(unsigned mask, std::uint32_t value);
[[noreturn]] void fail(const char* why);

}  // namespace embank::emulation

inline constexpr const dim3& threadIdx = embank::emulation::position.thread;
inline constexpr const dim3& blockIdx = embank::emulation::position.block;
inline constexpr const dim3& gridDim = embank::emulation::position.grid;

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return embank::emulation::launch(*config, [=] { kernel(arguments...); });
}

inline void __syncthreads() {
  embank::emulation::barrier();
}

__attribute__((no_sanitize("thread"))) inline bool __any_sync(unsigned mask, bool holds) {
  const std::uint32_t* const votes = embank::emulation::exchange(mask, holds ? 1 : 0);
  for (; mask != 0; mask &= mask - 1) {
    if (votes[__builtin_ctz(mask)] != 0) return true;
  }
  return false;
}

__attribute__((no_sanitize("thread"))) inline float __shfl_down_sync(unsigned mask, float value,
                                                                     unsigned by, unsigned width) {
  const unsigned lane = threadIdx.x % 32;
  const unsigned source = lane % width + by < width ? lane + by : lane;
  if ((mask >> source & 1U) == 0) embank::emulation::fail("a shuffle reads outside its mask");
  const std::uint32_t bits =
      embank::emulation::exchange(mask, std::bit_cast<std::uint32_t>(value))[source];
  return std::bit_cast<float>(bits);
}

inline int __ffsll(long long bits) {
  return __builtin_ffsll(bits);
}

inline std::uint32_t __float_as_uint(float value) {
  return std::bit_cast<std::uint32_t>(value);
}

[[noreturn]] inline void __trap() {
  embank::emulation::fail("a kernel trapped");
}
// NOLINTEND(clang-diagnostic-reserved-*, performance-no-int-to-ptr)
