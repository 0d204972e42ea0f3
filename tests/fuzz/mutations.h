#pragma once

#include "core/specs/options.h"
#include "tests/fuzz/target.h"

namespace embank::fuzz {

// libFuzzer's own, which use the dictionary and the comparisons that it saw.
void mutate_bytes(std::string& bytes);

// One near `old`, or at the edge of some type or limit.
std::uint64_t awkward_number(std::uint64_t old, Dice& dice);

// Changes, adds or removes aligned 64-bit words.
void mutate_words(std::string& bytes, Dice& dice);

void mutate_json(Json& root, Dice& dice);
// Mostly as JSON, if it is that. Each value then has a line.
void mutate_json_text(std::string& text, Dice& dice);

std::uint64_t word_at(std::string_view bytes, std::size_t offset);  // 0 past the end.
std::string word_bytes(std::uint64_t word);

}  // namespace embank::fuzz
