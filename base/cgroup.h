// The limits that Linux's control groups, of version 1 or 2, put on this process. A group is also
// bound by the limits of all groups above it, so each function gives the lowest.
//
// `root` stands for "/".
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace embank {

// The CPU quota, rounded up to whole cores.
std::optional<std::uint64_t> cgroup_cores(const std::filesystem::path& root = "/");

// The bytes past which the process is killed or throttled.
std::optional<std::uint64_t> cgroup_memory(const std::filesystem::path& root = "/");

}  // namespace embank
