#include "base/wall_time.h"

#include <algorithm>
#include <array>
#include <ctime>

namespace embank {

std::string time_now() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&now, &parts));
  return text.data();
}

double seconds_since(const std::string& time) {
  std::tm parts{};
  if (strptime(time.c_str(), "%FT%T", &parts) == nullptr) return 0;
  std::timespec now{};
  std::timespec_get(&now, TIME_UTC);
  return std::max(
      0.0, std::difftime(now.tv_sec, timegm(&parts)) + 1e-9 * static_cast<double>(now.tv_nsec));
}

}  // namespace embank
