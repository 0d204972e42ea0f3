#pragma once

#include "core/model/requests.h"

namespace embank {

// Over all its shards.
ShardUsage total_usage(const TableInfo& table);

// The JSON of Store::status and `embank status --json`.
std::string status_json(const Description& description);

}  // namespace embank
