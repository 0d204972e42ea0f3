#pragma once

#include "client/session/known_tables.h"

namespace embank {

// Fetches each distinct row once, in one request, and then repeats and pools the rows here.
Pulled pull(const std::vector<Lookup>& lookups, Version min_version, Session& session,
            KnownTables& tables, const CallContext& context);

}  // namespace embank
