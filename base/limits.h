// The cores and memory that this process may use. A Linux control group, of version 1 or 2, is also
// bound by the limits of all groups above it, so the lowest of those counts.
#pragma once

#include <cstdint>
#include <filesystem>

namespace embank {

// By the process's affinity, and by its CPU quota rounded up to whole cores.
unsigned usable_cores();

// The machine's memory, or less if the process would be killed or throttled. `root` stands for "/".
std::uint64_t usable_memory(const std::filesystem::path& root = "/");

// How much of that the tables get by default. The rest is for messages, checkpoints and the like.
std::uint64_t default_memory_limit(std::uint64_t usable);

// The default memory for all messages: a sixteenth of what this process may have, within reason.
std::uint64_t default_bytes_in_flight();

}  // namespace embank
