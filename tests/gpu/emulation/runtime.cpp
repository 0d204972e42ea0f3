// Streams, events and the rest of CUDA's runtime.
#include <algorithm>
#include <cfenv>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "tests/gpu/emulation/blocks.h"
#include "tests/gpu/emulation/emulation.h"
#include "tests/gpu/emulation/memory.h"

// A point in a stream.
struct EmulatedEvent {
  int device = 0;
  std::shared_ptr<EmulatedStream> stream;
  std::uint64_t position = 0;
};

struct EmulatedStream : std::enable_shared_from_this<EmulatedStream> {
  struct Step {
    std::function<void()> work;
    EmulatedEvent awaited;
  };

  EmulatedEvent end() { return {device, shared_from_this(), done + steps.size()}; }

  int device = 0;
  bool eager = false;
  bool held = false;
  std::uint64_t done = 0;
  std::deque<Step> steps;
};

struct EmulatedPool {
  int device = 0;
};

namespace embank::emulation {
namespace {

using Lock = std::unique_lock<std::mutex>;

std::size_t setting(const char* name, std::size_t otherwise) {
  const char* const text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

struct Card {
  std::size_t capacity = setting("EMBANK_EMULATED_MEMORY", std::size_t{8} << 30);
  std::size_t used = 0;
  Fault fault = Fault::none;
};

struct Machine {
  Machine() : cards(std::min<std::size_t>(setting("EMBANK_EMULATED_GPUS", 2), kMostDevices)) {
    for (int device = 0; device < std::ssize(cards); ++device) add_stream(device)->eager = true;
  }

  EmulatedStream* add_stream(int device) {
    streams.push_back(std::make_shared<EmulatedStream>());
    streams.back()->device = device;
    return streams.back().get();
  }

  std::mutex mutex;
  std::minstd_rand random{setting("EMBANK_EMULATED_SEED", 1)};
  std::vector<Card> cards;
  std::vector<std::shared_ptr<EmulatedStream>> streams;  // First, each device's default one.
  std::map<const void*, std::size_t> pinned;
  std::size_t synchronisations = 0;
};

Machine& machine() {
  static auto* const one = new Machine();
  return *one;
}

thread_local int current_device = 0;

void require(bool holds, const char* otherwise) {
  if (!holds) fail(otherwise);
}

cudaError_t status_of(int device) {
  return machine().cards.at(device).fault == Fault::lost ? cudaErrorLaunchFailure : cudaSuccess;
}

EmulatedStream& stream_of(cudaStream_t handle) {
  auto& streams = machine().streams;
  if (handle == nullptr) return *streams.at(current_device);
  require(std::any_of(streams.begin(), streams.end(),
                      [&](const auto& stream) { return stream.get() == handle; }),
          "this is not a stream");
  return *handle;
}

// False if a stream that is held stands in the way.
bool try_to_reach(const EmulatedEvent& point) {
  while (point.stream && point.stream->done < point.position) {
    EmulatedStream& stream = *point.stream;
    if (stream.held || !try_to_reach(stream.steps.front().awaited)) return false;
    const DeviceAccess access(stream.device);
    if (const auto& work = stream.steps.front().work) work();
    stream.steps.pop_front();
    ++stream.done;
  }
  return true;
}

void let_another_stream_run() {
  Machine& all = machine();
  if (all.random() % 2 == 0) try_to_reach(all.streams[all.random() % all.streams.size()]->end());
}

cudaError_t reach(Lock& lock, const EmulatedEvent& point) {
  ++machine().synchronisations;
  let_another_stream_run();
  while (!try_to_reach(point)) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
  }
  return status_of(point.device);
}

cudaError_t add_step(cudaStream_t handle, EmulatedStream::Step step) {
  EmulatedStream& stream = stream_of(handle);
  require(stream.device == current_device, "the stream is not the current device's");
  if (status_of(stream.device) != cudaSuccess) return status_of(stream.device);
  stream.steps.push_back(std::move(step));
  if (stream.eager) try_to_reach(stream.end());
  return cudaSuccess;
}

bool is_pinned(const void* address) {
  auto after = machine().pinned.upper_bound(address);
  if (after == machine().pinned.begin()) return false;
  --after;
  return address < static_cast<const std::byte*>(after->first) + after->second;
}

}  // namespace

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  const Lock lock(machine().mutex);
  return add_step(stream, {std::move(work)});
}

cudaError_t launch(const cudaLaunchConfig_t& config, std::function<void()> thread) {
  constexpr unsigned kMostLayers = 65535;
  require(config.gridDim.x > 0 && config.gridDim.y - 1 < kMostLayers, "a grid has a wrong size");
  return enqueue(config.stream, [config, thread = std::move(thread), device = current_device] {
    // A fibre keeps the floating-point mode that it last had.
    const bool wrong = machine().cards[device].fault == Fault::wrong_rounding;
    const auto wrongly = [&] {
      std::fesetround(FE_TOWARDZERO);
      thread();
      std::fesetround(FE_TONEAREST);
    };
    run_grid(config.gridDim, config.blockDim.x, wrong ? wrongly : thread, machine().random);
  });
}

void hold(cudaStream_t stream, bool held) {
  const Lock lock(machine().mutex);
  stream_of(stream).held = held;
}

std::size_t used_bytes(int device) {
  const Lock lock(machine().mutex);
  return machine().cards.at(device).used;
}

std::size_t limit_memory(int device, std::size_t bytes) {
  const Lock lock(machine().mutex);
  return std::exchange(machine().cards.at(device).capacity, bytes);
}

void set_fault(int device, Fault fault) {
  const Lock lock(machine().mutex);
  machine().cards.at(device).fault = fault;
}

std::size_t synchronisations() {
  const Lock lock(machine().mutex);
  return machine().synchronisations;
}

}  // namespace embank::emulation

using namespace embank::emulation;

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorNoDevice ? "no emulated device" : "an emulated failure";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(machine().cards.size());
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

// A device's card stands for its context.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, int,
                                             void*) {
  const auto get = +[](void** context) {
    *context = machine().cards.data() + current_device;
    return 0;
  };
  const auto set = +[](void* context) {
    current_device = static_cast<int>(static_cast<Card*>(context) - machine().cards.data());
    return 0;
  };
  const bool getting = std::string_view(name) == "cuCtxGetCurrent";
  *function = getting ? reinterpret_cast<void*>(get) : reinterpret_cast<void*>(set);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= std::ssize(machine().cards)) return cudaErrorInvalidValue;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, int, int) {
  *value = 9;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  const Lock lock(machine().mutex);
  *stream = machine().add_stream(current_device);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  Lock lock(machine().mutex);
  reach(lock, stream_of(stream).end());
  std::erase(machine().streams, stream->shared_from_this());
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock(machine().mutex);
  return reach(lock, stream_of(stream).end());
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const Lock lock(machine().mutex);
  return add_step(stream, {.awaited = *event});
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new EmulatedEvent{current_device};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Lock lock(machine().mutex);
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock lock(machine().mutex);
  require(stream_of(stream).device == event->device, "an event and its stream differ in device");
  *event = stream_of(stream).end();
  return status_of(event->device);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock(machine().mutex);
  if (machine().random() % 2 == 0 || !try_to_reach(*event)) return cudaErrorNotReady;
  return reach(lock, *event);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock(machine().mutex);
  return reach(lock, *event);
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned) {
  const Lock lock(machine().mutex);
  *data = ::operator new(bytes);
  machine().pinned[*data] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  const Lock lock(machine().mutex);
  machine().pinned.erase(data);
  ::operator delete(data);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  const Lock lock(machine().mutex);
  const Card& card = machine().cards.at(current_device);
  *total = card.capacity;
  *free = card.capacity - std::min(card.used, card.capacity);
  return status_of(current_device);
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  *pool = new EmulatedPool{properties->location.id};
  return cudaSuccess;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) {
  delete pool;
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, std::size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  const Lock lock(machine().mutex);
  require(stream_of(stream).device == pool->device, "a pool and its stream differ in device");
  Card& card = machine().cards.at(pool->device);
  if (card.fault == Fault::lost) return cudaErrorLaunchFailure;
  if (card.used + bytes > card.capacity) return cudaErrorMemoryAllocation;
  card.used += bytes;
  *data = allocate_on(pool->device, bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const Lock lock(machine().mutex);
  machine().cards.at(device_of(data)).used -= size_of(data);
  return add_step(stream, {[data] { release(data); }});
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memset(data, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  Lock lock(machine().mutex);
  const bool up = kind == cudaMemcpyHostToDevice;
  const bool down = kind == cudaMemcpyDeviceToHost;
  require(!(up && device_of(from) >= 0) && !(down && device_of(to) >= 0), "a copy's kind is wrong");
  if (up && !is_pinned(from)) {
    const auto* const first = static_cast<const std::byte*>(from);
    return add_step(stream, {[to, staged = std::vector(first, first + bytes)] {
                      std::memcpy(to, staged.data(), staged.size());
                    }});
  }
  const cudaError_t status = add_step(stream, {[=] { std::memcpy(to, from, bytes); }});
  return down && !is_pinned(to) ? reach(lock, stream_of(stream).end()) : status;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int target, const void* from, int source,
                                std::size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] {
    const DeviceAccess to_target(target);
    const DeviceAccess to_source(source);
    std::memcpy(to, from, bytes);
  });
}
