// The sums of matrix_kernels.h, for gradients that are some columns of a wider matrix.
#pragma once

#include "core/kernels/matrix_kernels.h"

namespace embank {

// Row i starts `stride` numbers after row i - 1.
struct StridedRows {
  const float* first = nullptr;
  std::size_t stride = 0;

  const float* row(std::size_t i) const { return first + i * stride; }
};

void add_gradients(GradientSums& sums, const std::uint32_t* numbers, Selection batch,
                   StridedRows grads);

void add_bag_gradients(GradientSums& sums, const std::uint32_t* numbers, const BagLayout& bags,
                       StridedRows grads);

}  // namespace embank
