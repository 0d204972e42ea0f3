#include "gpu/gpus.h"

#include <unistd.h>

#include <map>

#include "base/cpu.h"
#include "core/model/errors.h"
#include "gpu/gpu.h"
#include "gpu/self_check.h"

namespace embank::gpu {
namespace {

constexpr int kOldestGeneration = 8;

// A direct link that garbles copies is closed again, and they then go through the host.
void link(Gpu& rows, Gpu& caller) {
  caller.set_link(rows.device(), true);
  if (!failure_of([&] { check_copies(rows, caller); })) return;
  caller.set_link(rows.device(), false);
  check_copies(rows, caller);
}

class Registry final : public Accelerator {
 public:
  // Never destroyed: stores may outlive static destructors, and CUDA may not.
  static Registry& instance() {
    static auto* const registry = new Registry();
    return *registry;
  }

  // Call it before any use of CUDA.
  void claim() {
    pid_t owner = 0;
    if (owner_.compare_exchange_strong(owner, getpid()) || owner == getpid()) return;
    throw invalid_argument("CUDA cannot be used after a fork: start the process by spawning it");
  }

  Gpu& started(Device device) {
    claim();
    if (Gpu* const gpu = find(device)) return *gpu;
    const std::lock_guard one_at_a_time(starting_);
    if (Gpu* const gpu = find(device)) return *gpu;
    if (!faults_.contains(device)) {
      const std::optional<Error> failure = failure_of([&] { start_and_check(device); });
      if (!failure) return *find(device);
      const std::string text = concat(device_name(device), " cannot be used: ", failure->what());
      // Only a refusal of this GPU is final. Memory, or the GPU, may be free at the next try.
      if (failure->kind() != ErrorKind::invalid_argument) throw Error(failure->kind(), text);
      faults_[device] = text;
    }
    throw invalid_argument(faults_.at(device));
  }

  std::vector<Gpu*> all_started() {
    if (owner_ != getpid()) return {};
    const std::lock_guard lock(mutex_);
    return gpus_;
  }

  std::unique_ptr<DeviceBatch> begin(DeviceStream stream,
                                     std::function<void()> keep_waiting) const override {
    return make_batch(instance().started(stream.device), stream, std::move(keep_waiting));
  }

 private:
  Gpu* find(Device device) {
    const std::lock_guard lock(mutex_);
    const auto gpu = std::find_if(gpus_.begin(), gpus_.end(),
                                  [&](const Gpu* each) { return each->device() == device; });
    return gpu != gpus_.end() ? *gpu : nullptr;
  }

  void start_and_check(Device device) {
    if (const int gpus = count(); device < 0 || device >= gpus) {
      throw invalid_argument("this process sees ", gpus, gpus == 1 ? " GPU" : " GPUs");
    }
    int generation = 0;
    check(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device));
    if (generation < kOldestGeneration) {
      throw invalid_argument("its compute capability is ", generation, ".x, and embank needs ",
                             kOldestGeneration, ".0 or later");
    }
    auto gpu = std::make_unique<Gpu>(device);
    const StandardFloatMode float_mode;
    check_kernels(*gpu);
    for (Gpu* other : all_started()) {
      link(*gpu, *other);
      link(*other, *gpu);
    }
    const std::lock_guard lock(mutex_);
    gpus_.push_back(gpu.release());
  }

  std::atomic<pid_t> owner_ = 0;
  std::mutex starting_;
  std::map<Device, std::string> faults_;
  std::mutex mutex_;
  std::vector<Gpu*> gpus_;
};

// It is made as the library is loaded, because a fork at that moment would hang the child.
[[maybe_unused]] const Registry& early_registry = Registry::instance();

}  // namespace

int count() {
  Registry::instance().claim();
  int gpus = 0;
  const cudaError_t status = cudaGetDeviceCount(&gpus);
  if (status == cudaSuccess && gpus > 0) return gpus;
  cudaGetLastError();
  if (status == cudaErrorInsufficientDriver) {
    throw invalid_argument("there is no NVIDIA driver, or it is too old for CUDA ",
                           CUDART_VERSION / 1000);
  }
  throw invalid_argument("CUDA finds no GPU: ",
                         cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status));
}

void start(Device device) {
  Registry::instance().started(device).queue().check_intact();
}

std::unique_ptr<RowStore> make_row_store(const TableSpec& spec, Device device) {
  return make_row_store(spec, Registry::instance().started(device));
}

const Accelerator& accelerator() {
  return Registry::instance();
}

void drain() {
  // A callback may end a shard, which queues the freeing of its memory. So it takes two rounds.
  for (int round = 0; round < 2; ++round) {
    for (Gpu* gpu : Registry::instance().all_started()) gpu->queue().wait_until_finished();
  }
  for (const Gpu* gpu : Registry::instance().all_started()) failure_of([&] { gpu->trim(); });
}

}  // namespace embank::gpu
