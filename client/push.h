#pragma once

#include "client/retargeting.h"

namespace embank {

// Checks a push and sums its duplicate ids. The result owns its arrays. `sources`, if given, gets
// an entry for each table part.
Change prepare_push(const Push& push, Session& session, KnownTables& tables,
                    const CallContext& context, std::vector<PartSource>* sources = nullptr);

// Checks and copies the rows and slots of an assign.
Change prepare_assign(const TableInfo& table, std::span<const Id> ids, std::span<const float> rows,
                      const std::map<std::string, std::span<const float>>& slots,
                      std::optional<std::uint64_t> steps);

// Checks dense tensors, and copies them into parts that own their arrays.
std::vector<DensePart> copy_tensors(const std::vector<TensorView>& tensors);

}  // namespace embank
