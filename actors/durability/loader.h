#pragma once

#include "actors/commit/change_plan.h"
#include "actors/durability/layout_wishes.h"
#include "actors/durability/store_state.h"

namespace embank {

// What is wished for the shards and devices of tables that are loaded. Failing that, a table keeps
// what create_table asked for, and takes the node's defaults for the rest.
struct Layouts {
  std::vector<TableSpec> tables;
  bool node_shards_win = false;  // If they were given.
};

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
  // Sets the spec's shards, if they are not to be the default, and its device.
  Placement lay_out(TableSpec& spec) const;
  void load_table(const CheckpointChain& chain, const StoredTable& stored);
  std::vector<ChangePlan> prepare(const std::vector<LoggedChange>& changes);
  void apply(const Commit& commit, const std::vector<ChangePlan>& plans);

  const NodeContext& context_;
  StoreSettings unlimited_;
  bool node_shards_win_;
  LayoutWishes wishes_;
  Progress& progress_;
  StoreState state_;
};

}  // namespace embank
