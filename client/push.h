#pragma once

#include "client/session/known_tables.h"

namespace embank {

// Checks a push and sums its duplicate ids. The result owns its arrays.
Change prepare_push(const Push& push, Session& session, KnownTables& tables,
                    const CallContext& context);

// Checks dense tensors, and copies them into parts that own their arrays.
std::vector<DensePart> copy_tensors(const std::vector<TensorView>& tensors);

}  // namespace embank
