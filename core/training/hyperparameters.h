// The rules for the Hyperparameters that a push may carry.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "embank/spec.h"

namespace embank {

// Null stands for those of the table's optimizer, so that a push without them copies nothing.
using StepHyperparameters = std::shared_ptr<const Hyperparameters>;

// Throws OptionError unless a table with that optimizer can take a step with them.
void check(const Hyperparameters& step, const Optimizer& stored);

// The name of the first that differs between two steps of a table with that optimizer.
std::optional<std::string> first_difference(const StepHyperparameters& one,
                                            const StepHyperparameters& other,
                                            const Optimizer& stored);

// Whether a table with the optimizer `stored` trains just as one with `wanted`, if each push brings
// the lr and the Hyperparameters of that.
bool serves(const Optimizer& stored, const Optimizer& wanted);

}  // namespace embank
