#include "gpu/runtime.h"

#include "core/errors.h"

namespace embank::gpu {
namespace {

// Only the driver's interface can tell. It is looked up, so that the program needs no driver to
// load.
bool has_context(Device device) {
  using GetState = int (*)(int device, unsigned* flags, int* active);
  static const auto get_state = [] {
    constexpr unsigned kInterfaceVersion = 12000;
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuDevicePrimaryCtxGetState", &function, kInterfaceVersion,
                                     cudaEnableDefault, nullptr);
    return reinterpret_cast<GetState>(function);
  }();
  unsigned flags = 0;
  int active = 1;
  return get_state == nullptr || get_state(device, &flags, &active) != 0 || active != 0;
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or CUB would take it for a failure of its next launch.
  if (status == cudaErrorMemoryAllocation) {
    throw Error(ErrorKind::out_of_capacity, "the GPU's memory is full");
  }
  throw Error(ErrorKind::unavailable, concat("CUDA reports: ", cudaGetErrorString(status)));
}

// Setting a device creates a context on it, at a cost of some hundred MB. So a thread's default of
// GPU 0 is restored only if the process uses that GPU anyway.
CurrentDevice::CurrentDevice(Device device) : device_(device) {
  check(cudaGetDevice(&earlier_));
  check(cudaSetDevice(device));
}

CurrentDevice::~CurrentDevice() {
  if (earlier_ != device_ && has_context(earlier_)) cudaSetDevice(earlier_);
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return Stream(stream);
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync));
  return Event(event);
}

Pinned make_pinned(std::size_t bytes) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocMapped));
  return Pinned(static_cast<std::byte*>(data));
}

void order(cudaStream_t first, const Event& event, cudaStream_t then) {
  check(cudaEventRecord(event.get(), first));
  check(cudaStreamWaitEvent(then, event.get(), 0));
}

Buffer::Buffer(cudaMemPool_t pool, std::size_t bytes, DeviceStream stream)
    : size_(bytes), stream_(stream) {
  if (bytes == 0) return;
  const CurrentDevice current(stream.device);
  check(cudaMallocFromPoolAsync(&data_, bytes, pool, cuda_stream(stream)));
}

Buffer::~Buffer() {
  if (data_ == nullptr) return;
  // This fails only on a GPU that has failed, or in a process that is ending.
  failure_of([&] {
    const CurrentDevice current(stream_.device);
    check(cudaFreeAsync(data_, cuda_stream(stream_)));
  });
}

MemoryPool::MemoryPool(Device device, std::uint64_t kept_bytes) : device_(device) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties));
  pool_.reset(pool);
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes));
}

void MemoryPool::trim() const {
  check(cudaMemPoolTrimTo(pool_.get(), 0));
}

void MemoryPool::open_to(Device peer) const {
  // Without a link the copies still work, through the host.
  failure_of([&] {
    int linked = 0;
    check(cudaDeviceCanAccessPeer(&linked, peer, device_));
    const cudaMemAccessDesc access{{cudaMemLocationTypeDevice, peer},
                                   cudaMemAccessFlagsProtReadWrite};
    if (linked != 0) check(cudaMemPoolSetAccess(pool_.get(), &access, 1));
  });
}

}  // namespace embank::gpu
