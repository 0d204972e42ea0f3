// GPUs on the CPU, for tests: the real kernels and the real host code run on this.
//
// - Blocks run in a seeded order, and so do their threads, which are fibres. They may change over
// at
//   every barrier, shuffle and atomic.
// - A stream runs as late as it may, or at random earlier, so a missing wait shows. Only the
// default
//   stream runs at once.
// - Each allocation is one of its own, full of garbage. ASan sees overruns. Without ASan, and if
// the
//   CPU has protection keys, the host and other GPUs fault on it.
// - Without a sanitizer, every access of a kernel is checked for a race. See races.h.
//
// It knows nothing of a GPU's caches, memory ordering or speed. A misuse of CUDA ends the process.
//
// EMBANK_EMULATED_GPUS (2), EMBANK_EMULATED_MEMORY (bytes for each) and EMBANK_EMULATED_SEED set it
// up.
#pragma once

#include <cuda_runtime.h>

namespace embank::emulation {

// For those who replace a library's kernels: `work` runs in the stream's order.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);

// While it is held, nothing on this stream runs.
void hold(cudaStream_t stream, bool held);

std::size_t used_bytes(int device);
// Gives the earlier limit.
std::size_t limit_memory(int device, std::size_t bytes);

enum class Fault : std::uint8_t { none, wrong_rounding, lost };
void set_fault(int device, Fault fault);

// How often the host has waited for a GPU.
std::size_t synchronisations();

}  // namespace embank::emulation
