#pragma once

#include <cstdint>

#include "embank/spec.h"

namespace embank {

// One optimizer step, as the plain numbers that kernels take by value.
struct UpdateRule {
  enum class Formula : std::uint8_t {
    sgd,
    momentum,
    keras_momentum,
    adagrad,
    keras_adagrad,
    rowwise_adagrad,
    adam,
    amsgrad,
    ftrl,
  };

  Formula formula = Formula::sgd;
  bool nesterov = false;
  float lr = 0;               // For Adam, with the bias correction folded in.
  float coupled_decay = 0;    // g += coupled_decay * w
  float decoupled_decay = 0;  // w -= decoupled_decay * w
  float momentum = 0;
  float eps = 0;
  float beta1 = 0;
  float beta2 = 0;
  float one_minus_beta1 = 0;
  float one_minus_beta2 = 0;
  float power = 0;
  float l1 = 0;
  float twice_l2 = 0;
  float twice_shrinkage = 0;
  float beta = 0;
  std::uint64_t rounding_key = 0;  // Seeds the stochastic rounding of 16-bit rows.
};

// `step` counts the table's steps from 1. Hyperparameters that are `given` replace the optimizer's.
UpdateRule update_rule(const Optimizer& optimizer, double lr, std::uint64_t step,
                       const Hyperparameters* given = nullptr);

}  // namespace embank
