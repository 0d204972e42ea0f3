#include "core/kernels/update_rule.h"

#include <cmath>

#include "core/kernels/hash.h"

namespace embank {
namespace {

// By squaring, because std::pow differs between C libraries.
double integer_power(double base, std::uint64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1U, base *= base) {
    if ((exponent & 1U) != 0) result *= base;
  }
  return result;
}

UpdateRule::Formula formula_of(const Optimizer& optimizer) {
  using Formula = UpdateRule::Formula;
  const bool keras = optimizer.flavor == Optimizer::Flavor::tensorflow;
  switch (optimizer.kind) {
    case Optimizer::Kind::sgd:
      if (optimizer.momentum == 0) return Formula::sgd;
      return keras ? Formula::keras_momentum : Formula::momentum;
    case Optimizer::Kind::adagrad:
      return keras ? Formula::keras_adagrad : Formula::adagrad;
    case Optimizer::Kind::rowwise_adagrad:
      return Formula::rowwise_adagrad;
    case Optimizer::Kind::adam:
      return optimizer.amsgrad ? Formula::amsgrad : Formula::adam;
    case Optimizer::Kind::ftrl:
      return Formula::ftrl;
  }
  return Formula::sgd;
}

}  // namespace

UpdateRule update_rule(const Optimizer& optimizer, double lr, std::uint64_t step) {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const bool adam = optimizer.kind == Optimizer::Kind::adam;
  const bool decoupled = adam || optimizer.flavor == Optimizer::Flavor::tensorflow;
  const double correction = adam ? std::sqrt(1 - integer_power(optimizer.beta2, step)) /
                                       (1 - integer_power(optimizer.beta1, step))
                                 : 1;
  return {
      .formula = formula_of(optimizer),
      .nesterov = optimizer.nesterov,
      .lr = narrow(lr * correction),
      .coupled_decay = decoupled ? 0 : narrow(optimizer.weight_decay),
      .decoupled_decay = decoupled ? narrow(lr * optimizer.weight_decay) : 0,
      .momentum = narrow(optimizer.momentum),
      .eps = narrow(optimizer.eps),
      .beta1 = narrow(optimizer.beta1),
      .beta2 = narrow(optimizer.beta2),
      .one_minus_beta1 = narrow(1 - optimizer.beta1),
      .one_minus_beta2 = narrow(1 - optimizer.beta2),
      .power = narrow(-optimizer.lr_power),
      .l1 = narrow(optimizer.l1),
      .twice_l2 = narrow(2 * optimizer.l2),
      .twice_shrinkage = narrow(2 * optimizer.l2_shrinkage),
      .beta = narrow(optimizer.beta),
      .rounding_key = mix64(~step),
  };
}

}  // namespace embank
