#pragma once

#include <cuda_runtime.h>

#include <random>

namespace embank::emulation {

// Runs a kernel to its end. One at a time.
void run_grid(dim3 grid, unsigned block_threads, const std::function<void()>& thread,
              std::minstd_rand& random);

}  // namespace embank::emulation
