#pragma once

#include <map>
#include <set>

#include "actors/shard/tasks.h"
#include "storage/rows/dense_parameter.h"

namespace embank {

// The dense parameters of a node. No call throws. The coordinator has checked names and shapes.
class DenseShard {
 public:
  // Returns what to tell the coordinator, if anything.
  std::optional<Prepared> handle(const DenseTask& task);

  // Loads a checkpoint's parameters. Call it before the first task.
  void restore(const std::vector<DenseValues>& parameters, const Optimizer& optimizer);

  // The version of the last change that it was given.
  Version applied() const { return applied_; }

  // Set once it has missed a change. It then refuses all calls.
  const std::optional<Error>& broken() const { return broken_; }

 private:
  // A checkpoint in progress shares the parameters, and a shared one is copied before it changes.
  using Parameters = std::map<std::string, std::shared_ptr<DenseParameter>>;

  struct PreparedChange {
    Optimizer optimizer;
    Parameters parameters;             // Those that the change creates or replaces.
    std::vector<DensePart> gradients;  // Whole tensors.
  };

  void run(const ReadDenseTask& task);
  Prepared run(const PrepareDenseTask& task);
  void run(const ApplyTask& task);
  void run(const DiscardTask& task) { prepared_.erase(task.ticket); }
  void run(const SetOptimizerTask& task);
  void run(const MarkTask& task);
  void run(const DrainTask& task);
  void run(const SettleTask& task);

  void prepare(const PrepareDenseTask& task);
  void apply(const ApplyTask& task);

  Parameters parameters_;
  Version applied_ = 0;
  std::optional<SnapshotPiece> marked_;
  std::set<const DenseParameter*> shared_;
  std::map<Ticket, PreparedChange> prepared_;
  std::optional<Error> broken_;
};

}  // namespace embank
