#pragma once

#include <string>

namespace embank {

// Turns the JSON of Store::status into text for a terminal.
std::string status_report(const std::string& status_json);

}  // namespace embank
