// tests/cases, as cases_to_cpp.py gives them.
#pragma once

#include <vector>

#include "embank/data.h"
#include "embank/spec.h"

namespace embank::testing {

using Floats = std::vector<float>;

struct OptimizerCase {
  struct Step {
    std::vector<Id> ids;
    Floats grads;
    std::optional<double> lr;
  };

  std::string name;
  std::uint32_t dim = 0;
  Optimizer optimizer;
  std::vector<Id> ids;
  Floats initial;
  std::vector<Step> steps;
  Floats rows;
  std::map<std::string, Floats> slots;
};

struct PoolingCase {
  std::string name;
  std::uint32_t dim = 0;
  Combiner combiner = Combiner::sum;
  std::vector<Id> table_ids;
  std::vector<Id> ids;
  std::vector<std::int64_t> offsets;
  Floats table_rows;
  Floats weights;  // Empty for none.
  Floats pooled;
  Floats output_grads;
  Floats row_grads;
};

std::vector<OptimizerCase> optimizer_cases();
std::vector<PoolingCase> pooling_cases();

}  // namespace embank::testing
