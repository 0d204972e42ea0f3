#include "embank/spec.h"

namespace embank {

Optimizer Optimizer::of(Kind kind, Flavor flavor, std::optional<double> lr) {
  const bool tensorflow = flavor == Flavor::tensorflow;
  Optimizer optimizer;
  optimizer.kind = kind;
  optimizer.flavor = flavor;
  switch (kind) {
    case Kind::sgd:
      break;
    case Kind::adagrad:
      optimizer.lr = tensorflow ? 0.001 : 0.01;
      optimizer.initial_accumulator = tensorflow ? 0.1 : 0;
      optimizer.eps = tensorflow ? 1e-7 : 1e-10;
      break;
    case Kind::rowwise_adagrad:
      optimizer.eps = 1e-8;
      break;
    case Kind::adam:
      optimizer.lr = 0.001;
      optimizer.eps = tensorflow ? 1e-7 : 1e-8;
      break;
    case Kind::ftrl:
      optimizer.lr = 0.001;
      optimizer.initial_accumulator = 0.1;
      break;
  }
  optimizer.lr = lr.value_or(optimizer.lr);
  return optimizer;
}

}  // namespace embank
