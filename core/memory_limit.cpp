#include "core/memory_limit.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace embank {
namespace {

// In a container, `group` may name folders above what is mounted, so each may be missing.
std::uint64_t lowest_limit(const std::filesystem::path& mount, std::filesystem::path group,
                           const char* file) {
  std::uint64_t lowest = ~std::uint64_t{0};
  for (group = group.relative_path();; group = group.parent_path()) {
    // With no limit the file says "max", and the read fails.
    if (std::uint64_t limit = 0; std::ifstream(mount / group / file) >> limit) {
      lowest = std::min(lowest, limit);
    }
    if (group.empty()) return lowest;
  }
}

}  // namespace

std::uint64_t usable_memory(const std::filesystem::path& root) {
  auto bytes = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  const std::filesystem::path mount = root / "sys/fs/cgroup";
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is number:controllers:path. Version 2 names no controllers.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (controllers.empty()) bytes = std::min(bytes, lowest_limit(mount, path, "memory.max"));
    if (controllers.find("memory") == std::string::npos) continue;
    bytes = std::min(bytes, lowest_limit(mount / "memory", path, "memory.limit_in_bytes"));
  }
  return bytes;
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
