#pragma once

#include <cstdint>
#include <filesystem>

namespace embank {

// The memory that this process may use: the machine's, or the lowest limit of its cgroup and those
// above it. `root` stands for "/".
std::uint64_t usable_memory(const std::filesystem::path& root = "/");

// How much of that the tables get by default. The rest is for messages, checkpoints and the like.
std::uint64_t default_memory_limit(std::uint64_t usable);

// For the messages of all clients: a sixteenth of what this process may have, within reason.
std::uint64_t default_bytes_in_flight();

}  // namespace embank
