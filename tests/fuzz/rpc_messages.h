// What a client sends on its socket.
#pragma once

#include "tests/fuzz/target.h"

namespace embank::fuzz {

inline constexpr const char* kWriteToken = "write";
inline constexpr const char* kReadToken = "read";

// Whole messages, and then whatever is left.
std::vector<std::string> split_messages(std::string_view stream);

// Between them they call every method.
std::vector<std::string> sample_conversations();

void mutate_conversation(std::string& stream, Dice& dice);

}  // namespace embank::fuzz
