#pragma once

#include <map>

#include "actors/tasks.h"
#include "storage/dense_parameter.h"

namespace embank {

// The dense parameters of a node. No call throws. The coordinator has checked names and shapes.
class DenseShard {
 public:
  // Returns what to tell the coordinator, if anything.
  std::optional<Staged> handle(const DenseTask& task);

 private:
  struct StagedChange {
    Optimizer optimizer;
    std::map<std::string, DenseParameter> parameters;  // To set.
    std::vector<DensePart> gradients;                  // Whole tensors.
  };

  void run(const ReadDenseTask& task);
  Staged run(const StageDenseTask& task);
  void run(const ApplyTask& task);
  void run(const DiscardTask& task);

  void stage(const StageDenseTask& task);
  void apply(const ApplyTask& task);

  std::map<std::string, DenseParameter> parameters_;
  std::map<Ticket, StagedChange> staged_;
  std::optional<Error> broken_;
};

}  // namespace embank
