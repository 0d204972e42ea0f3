#include "core/kernels/update_rule.h"

#include <algorithm>
#include <cmath>
#include <limits>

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

UpdateRule::Formula formula_of(const Optimizer& optimizer, double momentum) {
  using Formula = UpdateRule::Formula;
  const bool keras = optimizer.flavor == Optimizer::Flavor::tensorflow;
  switch (optimizer.kind) {
    case Optimizer::Kind::sgd:
      // Only the stored momentum says whether a record has that slot.
      if (momentum == 0 || optimizer.momentum == 0) return Formula::sgd;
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

UpdateRule update_rule(const Optimizer& optimizer, double lr, std::uint64_t step,
                       const Hyperparameters* given) {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const Hyperparameters now = given != nullptr ? *given : Hyperparameters::of(optimizer);
  const bool adam = optimizer.kind == Optimizer::Kind::adam;
  const bool decoupled =
      adam ? !now.couples_decay : optimizer.flavor == Optimizer::Flavor::tensorflow;
  const double first_bias = adam ? 1 - integer_power(now.beta1, step) : 1;
  const double second_bias = adam ? std::sqrt(1 - integer_power(now.beta2, step)) : 1;
  // An eps that vanished in float32 would let a zero gradient divide 0 by 0.
  const float eps = now.scales_eps
                        ? std::max(narrow(now.eps * second_bias), std::numeric_limits<float>::min())
                        : narrow(now.eps);
  return {
      .formula = formula_of(optimizer, now.momentum),
      .nesterov = now.nesterov,
      .lr = narrow(lr * (second_bias / first_bias)),
      .coupled_decay = decoupled ? 0 : narrow(now.weight_decay),
      .decoupled_decay = decoupled ? narrow(lr * now.weight_decay) : 0,
      .momentum = narrow(now.momentum),
      .eps = eps,
      .beta1 = narrow(now.beta1),
      .beta2 = narrow(now.beta2),
      .one_minus_beta1 = narrow(1 - now.beta1),
      .one_minus_beta2 = narrow(1 - now.beta2),
      .power = narrow(-optimizer.lr_power),
      .l1 = narrow(optimizer.l1),
      .twice_l2 = narrow(2 * optimizer.l2),
      .twice_shrinkage = narrow(2 * optimizer.l2_shrinkage),
      .beta = narrow(optimizer.beta),
      .rounding_key = mix64(~step),
  };
}

}  // namespace embank
