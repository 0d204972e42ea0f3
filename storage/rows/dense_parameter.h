#pragma once

#include <vector>

#include "core/kernels/update_rule.h"
#include "core/requests/requests.h"

namespace embank {

// A dense tensor with its optimizer state. Its rows lie along the first axis; a scalar is one row.
class DenseParameter {
 public:
  // Slots start afresh. Throws std::bad_alloc.
  DenseParameter(const std::string& name, Shape shape, std::span<const float> values,
                 const Optimizer& optimizer);

  const Shape& shape() const { return shape_; }
  std::span<const float> values() const { return values_; }
  std::span<const float> slots() const { return slots_; }
  void set_slots(std::span<const float> slots) { slots_.assign(slots.begin(), slots.end()); }
  std::size_t row_width() const { return row_width_; }

  void update(const UpdateRule& rule, const float* grads);

  // One optimizer step on some distinct rows, with one row of `grads` for each.
  void update_rows(const UpdateRule& rule, std::span<const Id> rows, const float* grads);

 private:
  void update_row(const UpdateRule& rule, std::size_t row, const float* grads);

  Shape shape_;
  std::vector<float> values_;
  std::size_t rows_;
  std::size_t row_width_;
  std::size_t slot_width_;
  std::vector<float> slots_;  // One whole slot after another.
};

}  // namespace embank
