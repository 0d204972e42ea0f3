#include "core/training/hyperparameters.h"

#include "core/specs/options.h"
#include "core/specs/spec_json.h"

namespace embank {

void check(const Hyperparameters& step, const Optimizer& stored) {
  using Kind = Optimizer::Kind;
  check_numbers(step, stored);
  const auto require = [](bool holds, const char* option, const char* needs) {
    if (!holds) throw OptionError({option}, concat("needs a table whose optimizer is ", needs));
  };
  require(step.momentum == 0 || (stored.kind == Kind::sgd && stored.momentum != 0), "momentum",
          "SGD with a momentum");
  require(
      step.weight_decay == 0 || (stored.kind != Kind::rowwise_adagrad && stored.kind != Kind::ftrl),
      "weight_decay", "SGD, Adagrad or Adam");
  require(!step.couples_decay || stored.kind == Kind::adam, "couples_decay", "Adam");
  require(!step.scales_eps || stored.kind == Kind::adam, "scales_eps", "Adam");
}

std::optional<std::string> first_difference(const StepHyperparameters& one,
                                            const StepHyperparameters& other,
                                            const Optimizer& stored) {
  if (one == other) return std::nullopt;
  const Hyperparameters first = one ? *one : Hyperparameters::of(stored);
  const Hyperparameters second = other ? *other : Hyperparameters::of(stored);
  if (first == second) return std::nullopt;
  if (first.momentum != second.momentum) return "momentum";
  if (first.beta1 != second.beta1 || first.beta2 != second.beta2) return "betas";
  if (first.eps != second.eps) return "eps";
  if (first.weight_decay != second.weight_decay) return "weight_decay";
  return "the optimizer's formula";
}

bool serves(const Optimizer& stored, const Optimizer& wanted) {
  // A step with no momentum leaves that slot alone, but one with a momentum needs it.
  if (wanted.momentum != 0 && stored.momentum == 0) return false;
  const auto lasting_options = [](const Optimizer& optimizer) {
    Json options = as_json(optimizer);
    for (const char* key : {"lr", "momentum", "nesterov", "betas", "eps", "weight_decay"})
      options.erase(key);
    return options;
  };
  return lasting_options(stored) == lasting_options(wanted);
}

}  // namespace embank
