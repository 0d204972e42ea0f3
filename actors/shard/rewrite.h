// A rewrite is a change to a table that its shards must check and make room for, although it brings
// no rows: an alter, an imported table's first create_table, or the merge of a draft.
#pragma once

#include "core/model/errors.h"
#include "core/requests/change.h"

namespace embank {

struct Rewrite {
  TableInfo from;
  // The table afterwards, still without its new id. It has as many shards, and the same clock if
  // both have retention. Its devices differ only for an imported table.
  TableInfo to;
  // Its rows overwrite the table's. It has the records and partitions of `to`.
  std::optional<TableInfo> draft;
  bool restarts_slots = false;  // Even those that the new optimizer could keep.
};

// All the rewrites of one change. No other change is committed between its prepare and its apply.
struct RewriteOrder {
  Ticket ticket = 0;  // For the shards' answers.
  std::vector<Rewrite> rewrites;
  // What all nodes gave as `leaving`. Rows move only in an order with one rewrite.
  std::vector<MovedRows> arrivals;
  bool is_committed = false;  // It has its version already, so no limit is a reason to refuse it.
};

// Whether a node can commit an order.
struct RewriteVote {
  std::optional<Error> refusal;
  std::vector<MovedRows> leaving;  // The rows that other nodes hold afterwards.
};

// For a rewrite whose time ran out because of a checkpoint. A large load makes one due, and must
// not fail at its last step for it. Clients of the first release send create_table, and lack the
// kind.
inline ErrorKind kind_of_postponement(const Change& change) {
  return change.kind() == ChangeKind::create_table ? ErrorKind::unavailable : ErrorKind::postponed;
}

// The refusal of an alter for which more than kMostMovedBytes would be leaving.
inline Error too_much_would_move(const TableSpec& spec) {
  return table_error(
      spec.name, "this max_rows or max_pending gives it other partitions, and more ", "than ",
      format_bytes(kMostMovedBytes), " of its rows would have to move ",
      "between nodes. Create a table with the new spec, and fill it with store.load");
}

}  // namespace embank
