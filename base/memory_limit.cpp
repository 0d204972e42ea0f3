#include "base/memory_limit.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "base/cgroup.h"

namespace embank {

std::uint64_t usable_memory(const std::filesystem::path& root) {
  const auto machine = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return std::min(machine, cgroup_memory(root).value_or(machine));
}

std::uint64_t default_bytes_in_flight() {
  std::uint64_t usable = usable_memory();
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0)
      usable = std::min<std::uint64_t>(usable, limit.rlim_cur);
  }
  return std::clamp(usable / 16, std::uint64_t{64} << 20, std::uint64_t{2} << 30);
}

std::uint64_t default_memory_limit(std::uint64_t usable) {
  constexpr std::uint64_t kBuffers = std::uint64_t{512} << 20;
  return usable - std::max(usable / 5, std::min(usable / 2, kBuffers));
}

}  // namespace embank
