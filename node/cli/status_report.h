#pragma once

#include <string>
#include <vector>

namespace embank {

// Turns the JSON of Store::status into text for a terminal.
std::string status_report(const std::string& status_json);

// Lays rows out in right-aligned columns. The last column is not padded, so put names there: their
// width in a terminal is hard to know.
std::string columns(const std::vector<std::vector<std::string>>& rows);

}  // namespace embank
