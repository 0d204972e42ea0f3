#pragma once

#include "actors/commit/catalog.h"

namespace embank {

// What a change does to the tables and drafts of a catalog.
struct TablePlan {
  // A table that goes on under a new id, with the shards of a table or of a draft.
  struct Heir {
    TableId predecessor = 0;
    Catalog::Entry entry;     // Its id is 0.
    bool is_rewrite = false;  // The shards must agree first: see Rewrite.
    TableId merged_draft = 0;
    bool restarts_slots = false;
  };

  std::shared_ptr<const TableInfo>
      found;                              // Set if a create_table or an adoption has nothing to do.
  std::optional<Catalog::Entry> created;  // Its id is 0.
  std::vector<Heir> heirs;
  std::vector<TableId> dropped;
  std::optional<std::pair<TableId, std::string>> provenance;  // The table keeps its id.
};

// For an operation that changes_tables(). It changes nothing, and throws the reason to refuse.
TablePlan plan_table_change(const Operation& operation, const ChangeId& id, const Catalog& catalog);

}  // namespace embank
