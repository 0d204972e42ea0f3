// gpus.h in a build without the CUDA toolkit.
#include "core/model/errors.h"
#include "gpu/gpus.h"

namespace embank::gpu {
namespace {

[[noreturn]] void refuse() {
  throw invalid_argument("this embank was built without CUDA: install the toolkit and rebuild it");
}

struct NoAccelerator final : Accelerator {
  std::unique_ptr<DeviceBatch> begin(DeviceStream, std::function<void()>) const override {
    refuse();
  }
};

// Not a static in its function, which a fork could leave locked: see base/fork.h.
const NoAccelerator kNoAccelerator;

}  // namespace

int count() {
  refuse();
}

void start(Device) {
  refuse();
}

std::unique_ptr<RowStore> make_row_store(const TableSpec&, Device) {
  refuse();
}

const Accelerator& accelerator() {
  return kNoAccelerator;
}

void drain() {}

}  // namespace embank::gpu
