// Lets a push that was prepared for a table go to that table as it is after an alter. A call that
// waits is simply made again, but a background push no longer has its caller's arrays.
#pragma once

#include "client/session/known_tables.h"

namespace embank {

// What one table part of a push was made from.
struct PartSource {
  std::shared_ptr<const TableInfo> table;
  // The part's lr is the client's own, or was worked out from the spec, and ends when the
  // optimizer's kind or lr is altered.
  bool is_lr_for_optimizer = false;
  // For each id of the batch, its position in the part. Empty if the part's ids were distinct
  // already, or were summed on a GPU.
  Array<const std::uint32_t> positions;
};

// Call it after the store has answered not_found. `sources` has one entry for each table part.
// Returns false if no table was altered, or if another table has taken the name of one.
bool retarget(PushGradients& push, std::vector<PartSource>& sources, Session& session,
              KnownTables& tables, const CallContext& context);

}  // namespace embank
