#include "gpu/runtime.h"

#include "core/model/errors.h"

namespace embank::gpu {
namespace {

// Looked up, so that the program needs no driver to load.
template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kInterfaceVersion = 12000;
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, kInterfaceVersion, cudaEnableDefault, nullptr);
  return reinterpret_cast<Function*>(function);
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

// It restores the context and not the device: a thread that had none counts as being on GPU 0, and
// setting that would create a context there, of some hundred MB.
CurrentDevice::CurrentDevice(Device device) {
  static const auto get_context = driver_function<int(void**)>("cuCtxGetCurrent");
  if (get_context != nullptr) get_context(&earlier_context_);
  check(cudaSetDevice(device));
  cudaThreadExchangeStreamCaptureMode(&capture_mode_);
}

CurrentDevice::~CurrentDevice() {
  static const auto set_context = driver_function<int(void*)>("cuCtxSetCurrent");
  cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  if (set_context != nullptr) set_context(earlier_context_);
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

std::shared_ptr<void> share(Event event, Device device) {
  return {event.release(), [device](cudaEvent_t last) {
            failure_of([&] {
              const CurrentDevice current(device);
              cudaEventDestroy(last);
            });
          }};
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
  const CurrentDevice current(device);
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties));
  pool_.reset(pool);
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes));
}

void MemoryPool::trim() const {
  const CurrentDevice current(device_);
  check(cudaMemPoolTrimTo(pool_.get(), 0));
}

void MemoryPool::set_link(Device peer, bool open) const {
  // Without a link the copies still work, through the host.
  failure_of([&] {
    const CurrentDevice current(device_);
    int linked = 0;
    check(cudaDeviceCanAccessPeer(&linked, peer, device_));
    const cudaMemAccessDesc access{
        {cudaMemLocationTypeDevice, peer},
        open ? cudaMemAccessFlagsProtReadWrite : cudaMemAccessFlagsProtNone};
    if (linked != 0) check(cudaMemPoolSetAccess(pool_.get(), &access, 1));
  });
}

}  // namespace embank::gpu
