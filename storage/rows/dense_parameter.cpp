#include "storage/rows/dense_parameter.h"

#include "core/kernels/row_kernels.h"

namespace embank {

DenseParameter::DenseParameter(const std::string& name, Shape shape, std::span<const float> values,
                               const Optimizer& optimizer)
    : shape_(std::move(shape)),
      values_(values.begin(), values.end()),
      rows_(values.empty()   ? 0
            : shape_.empty() ? 1
                             : shape_[0]),
      row_width_(rows_ == 0 ? 0 : values.size() / rows_),
      slot_width_(slot_width(optimizer, row_width_)) {
  const std::size_t slots = slot_names(optimizer).size();
  const std::size_t slot_size = rows_ * slot_width_;
  slots_.resize(slots * slot_size);
  for (std::size_t slot = 0; slot < slots; ++slot) {
    const auto seed = static_cast<std::uint64_t>(hash_id(name));
    fill_initial(initial_slot_rule(optimizer, slot, seed), 0, slots_.data() + slot * slot_size,
                 slot_size);
  }
}

void DenseParameter::update(const UpdateRule& rule, const float* grads) {
  if (rule.formula != UpdateRule::Formula::rowwise_adagrad) {
    update_numbers(rule, values_.data(), slots_.data(), values_.size(), grads, values_.size());
    return;
  }
  for (std::size_t row = 0; row < rows_; ++row) update_row(rule, row, grads + row * row_width_);
}

void DenseParameter::update_rows(const UpdateRule& rule, std::span<const Id> rows,
                                 const float* grads) {
  if (values_.empty()) return;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    update_row(rule, static_cast<std::size_t>(rows[i]), grads + i * row_width_);
  }
}

void DenseParameter::update_row(const UpdateRule& rule, std::size_t row, const float* grads) {
  float* const slots = slots_.empty() ? nullptr : slots_.data() + row * slot_width_;
  update_numbers(rule, values_.data() + row * row_width_, slots, rows_ * slot_width_, grads,
                 row_width_);
}

}  // namespace embank
