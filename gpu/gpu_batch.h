#pragma once

#include "core/kernels/accelerator.h"

namespace embank::gpu {

class Gpu;

// The stream must be this GPU's.
std::unique_ptr<DeviceBatch> make_batch(Gpu& gpu, DeviceStream stream,
                                        std::function<void()> keep_waiting);

}  // namespace embank::gpu
