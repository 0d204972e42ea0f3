#pragma once

namespace embank::gpu {

class Gpu;

// Runs every kernel on small tables, and compares the bits with the same arithmetic on the host.
// Throws an Error that names the first difference.
void check_kernels(Gpu& gpu);

// Checks in the same way a read from a shard on one GPU by a caller on another.
void check_copies(Gpu& rows, Gpu& caller);

}  // namespace embank::gpu
