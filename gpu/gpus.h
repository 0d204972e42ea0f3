// This process's GPUs. There is no CUDA type here, and a build without CUDA has the same functions.
// All are safe to call from many threads.
#pragma once

#include "core/kernels/accelerator.h"
#include "storage/rows/row_store.h"

namespace embank::gpu {

// At least 1. Otherwise it throws an Error that says why there is none.
int count();

// The first call for a GPU starts it and checks every kernel, which takes a moment. Throws an Error
// that says why it cannot be used. The calls below do this too.
void start(Device device);

// The spec must have its defaults filled in.
std::unique_ptr<RowStore> make_row_store(const TableSpec& spec, Device device);

const Accelerator& accelerator();

// Waits for what the row stores have queued so far, their callbacks included, and gives idle
// memory back.
void drain();

}  // namespace embank::gpu
