// Turns a value that is known at run time into a constant, so that a loop or a kernel is compiled
// once for each.
#pragma once

#include <type_traits>

#include "core/kernels/update_rule.h"

namespace embank {

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

// Calls body(Constant<value>()).
template <auto... kCandidates, class Value, class Body>
void specialize(Value value, Body body) {
  ((value == kCandidates ? body(Constant<kCandidates>()) : void()), ...);
}

template <class Body>
void with_dtype(DType dtype, Body body) {
  specialize<DType::float32, DType::float16, DType::bfloat16>(dtype, body);
}

template <class Body>
void with_formula(UpdateRule::Formula formula, Body body) {
  using Formula = UpdateRule::Formula;
  specialize<Formula::sgd, Formula::momentum, Formula::keras_momentum, Formula::adagrad,
             Formula::keras_adagrad, Formula::rowwise_adagrad, Formula::adam, Formula::amsgrad,
             Formula::ftrl>(formula, body);
}

}  // namespace embank
