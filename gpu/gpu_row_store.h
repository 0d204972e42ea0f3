#pragma once

#include "storage/rows/row_store.h"

namespace embank::gpu {

class Gpu;

// Takes no device memory until it has to.
std::unique_ptr<RowStore> make_row_store(const TableSpec& spec, Gpu& gpu);

}  // namespace embank::gpu
