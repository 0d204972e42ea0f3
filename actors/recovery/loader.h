#pragma once

#include "actors/recovery/store_state.h"
#include "actors/recovery/table_layout.h"

namespace embank {

// Builds a store on the calling thread, from a checkpoint and from logged changes. Throws Error.
class Loader {
 public:
  Loader(const NodeContext& context, const Layouts& layouts, std::uint64_t epoch,
         Progress& progress);

  // Call it at most once, before any replay.
  void load(const CheckpointChain& chain);

  // Applies a decision, with this node's parts of it. Throws invalid_argument if it does not fit.
  void replay(const std::vector<LoggedChange>& parts, const Decision& decision);

  StoreState& state() { return state_; }

 private:
  const NodeContext& context_;
  StoreSettings unlimited_;  // A change that was taken once is not too large now.
  LayoutChooser layouts_;
  Progress& progress_;
  StoreState state_;
};

}  // namespace embank
