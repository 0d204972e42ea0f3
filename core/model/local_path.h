#pragma once

#include <filesystem>
#include <string_view>

namespace embank {

// Throws invalid_argument if a path that a user gave is a URL. The system would take
// "s3://bucket" for a local folder called "s3:". `what` names the path in the error.
void check_not_url(std::string_view what, const std::filesystem::path& path);

}  // namespace embank
