// Helpers for messages that people read.
#pragma once

#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace embank {

template <class... Pieces>
std::string concat(const Pieces&... pieces) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << pieces);
  return text.str();
}

bool is_utf8(std::string_view text);

// A user's text as one line of valid UTF-8, with control characters escaped.
std::string printable(std::string_view text);

// Like printable, but in quotes, and cut short if the text is very long.
std::string quote(std::string_view text);

std::string lowercase(std::string_view text);

std::string join(const std::vector<std::string>& names, std::string_view separator = ", ");

// The candidate that takes the fewest edits to reach. There must be at least one.
const std::string& nearest(std::string_view name, const std::vector<std::string>& candidates);

// As Python prints a tuple.
std::string format_shape(const std::vector<std::uint64_t>& shape);

// Such as "1.5 GiB".
std::string format_bytes(std::uint64_t bytes);

// Reads "512", "64 MiB" or "1.5GB", in any letter case.
std::optional<std::uint64_t> parse_bytes(std::string_view text);

}  // namespace embank
