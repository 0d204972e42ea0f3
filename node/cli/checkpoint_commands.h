// The commands that read checkpoints offline. Each path is a checkpoint, or a folder of them.
#pragma once

#include <string>
#include <vector>

namespace embank {

std::string inspect_checkpoint(const std::string& path, bool as_json);

// Of a folder, every checkpoint on its current history, and the abandoned ones that it lists.
// Throws what is wrong.
std::string verify_checkpoints(const std::string& path);

// What differs in their contents. Layout, version and history do not count.
std::vector<std::string> diff_checkpoints(const std::string& one, const std::string& other);

}  // namespace embank
