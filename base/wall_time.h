// Times of day as checkpoints record them: ISO 8601, in UTC.
#pragma once

#include <string>

namespace embank {

std::string time_now();

// Never negative, and 0 for a text that is no such time.
double seconds_since(const std::string& time);

}  // namespace embank
