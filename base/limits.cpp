#include "base/limits.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <optional>
#include <sstream>
#include <thread>
#include <vector>

namespace embank {
namespace {

using Path = std::filesystem::path;
using Limit = std::optional<std::uint64_t>;

// Version 2 has one hierarchy for all controllers, and names none of them.
constexpr const char* kUnified = "";

struct Mount {
  Path point;
  Path top_group;  // A container sees only the groups from its own down.
};

bool lists(const std::string& controllers, const std::string& wanted) {
  return ("," + controllers + ",").find("," + wanted + ",") != std::string::npos;
}

// In mountinfo, a space or a backslash in a path is a backslash and three octal digits.
Path unescaped(std::string text) {
  for (std::size_t at = 0; at + 4 <= text.size(); ++at) {
    if (text[at] != '\\') continue;
    unsigned char code = 0;
    std::from_chars(text.data() + at + 1, text.data() + at + 4, code, 8);
    text.replace(at, 4, 1, static_cast<char>(code));
  }
  return text;
}

// The usual place is included, for sandboxes whose mountinfo does not list it.
std::vector<Mount> mounts_of(const std::string& controller, const Path& root) {
  std::vector<Mount> mounts{{Path("/sys/fs/cgroup") / controller, "/"}};
  std::ifstream table(root / "proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    std::istringstream fields(line);
    std::string skipped, top_group, point, type, options;
    fields >> skipped >> skipped >> skipped >> top_group >> point;
    while (fields >> skipped && skipped != "-") continue;
    fields >> type >> skipped >> options;
    if (controller.empty() ? type == "cgroup2" : type == "cgroup" && lists(options, controller))
      mounts.push_back({unescaped(point), unescaped(top_group)});
  }
  return mounts;
}

// The folders of the process's group, and of those above it. Some may not exist.
std::vector<Path> group_folders(const std::string& controller, const Path& root) {
  std::vector<Path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string number, controllers, own; std::getline(groups, number, ':') &&
                                             std::getline(groups, controllers, ':') &&
                                             std::getline(groups, own);) {
    if (!lists(controllers, controller)) continue;
    for (const Mount& mount : mounts_of(controller, root)) {
      const Path below_top = Path(own).lexically_relative(mount.top_group);
      if (below_top.empty() || *below_top.begin() == "..") continue;
      folders.push_back(root / mount.point.relative_path());
      for (const Path& name : below_top) folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

// Where there is no limit, the file is missing, or says "max" or -1.
Limit read_positive(std::istream& file) {
  std::int64_t number = 0;
  return file >> number && number > 0 ? Limit(number) : std::nullopt;
}

Limit number_in(const Path& path) {
  std::ifstream file(path);
  return read_positive(file);
}

void lower(std::uint64_t& lowest, Limit limit) {
  if (limit) lowest = std::min(lowest, *limit);
}

Limit whole_cores(Limit quota, Limit period) {
  return quota && period ? Limit((*quota + *period - 1) / *period) : std::nullopt;
}

}  // namespace

unsigned usable_cores() {
  std::uint64_t cores = std::thread::hardware_concurrency();
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  for (const Path& folder : group_folders(kUnified, "/")) {
    std::ifstream file(folder / "cpu.max");
    const Limit quota = read_positive(file);
    lower(cores, whole_cores(quota, read_positive(file)));
  }
  for (const Path& folder : group_folders("cpu", "/")) {
    lower(cores, whole_cores(number_in(folder / "cpu.cfs_quota_us"),
                             number_in(folder / "cpu.cfs_period_us")));
  }
  return static_cast<unsigned>(std::max<std::uint64_t>(cores, 1));
}

std::uint64_t usable_memory(const std::filesystem::path& root) {
  auto memory = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  for (const Path& folder : group_folders(kUnified, root)) {
    lower(memory, number_in(folder / "memory.max"));
    // Past this one the kernel stalls the process until memory is freed, which rows never are.
    lower(memory, number_in(folder / "memory.high"));
  }
  for (const Path& folder : group_folders("memory", root))
    lower(memory, number_in(folder / "memory.limit_in_bytes"));
  return memory;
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
