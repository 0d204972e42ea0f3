#pragma once

#include "core/model/requests.h"

namespace embank {

// The JSON of Store::status and `embank status --json`.
std::string status_json(const Description& description);

}  // namespace embank
