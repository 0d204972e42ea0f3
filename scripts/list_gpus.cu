// Prints this machine's GPUs, or fails and says why there is none.
#include <cstdio>

int main() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    std::fprintf(stderr, "This machine has no usable GPU: %s\n",
                 cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status));
    return 1;
  }
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties{};
    cudaGetDeviceProperties(&properties, device);
    std::printf("cuda:%d  %s, compute capability %d.%d, %zu MiB\n", device, properties.name,
                properties.major, properties.minor, properties.totalGlobalMem >> 20);
  }
}
