#pragma once

#include "actors/commit/change_plan.h"
#include "actors/durability/store_state.h"
#include "actors/durability/table_layout.h"

namespace embank {

// Builds a store on the calling thread, from a checkpoint and from logged changes. Throws Error.
class Loader {
 public:
  Loader(const NodeContext& context, const Layouts& layouts, std::uint64_t epoch,
         Progress& progress);

  // At most once, and first.
  void load(const CheckpointChain& chain);

  // Throws invalid_argument if they do not fit the store.
  void replay(const std::vector<LoggedChange>& changes, const LoggedCommit& commit);
  void replay(const std::vector<LoggedChange>& parts, const Decision& decision);

  StoreState& state() { return state_; }

 private:
  std::vector<ChangePlan> prepare(const std::vector<LoggedChange>& changes);
  void apply(const Commit& commit, const std::vector<ChangePlan>& plans);

  const NodeContext& context_;
  StoreSettings unlimited_;
  LayoutChooser layouts_;
  Progress& progress_;
  StoreState state_;
};

}  // namespace embank
