#include "base/text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <iomanip>
#include <map>
#include <numeric>

namespace embank {
namespace {

// The length of the valid UTF-8 sequence that starts `text`, or 0.
std::size_t sequence_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const std::size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (text.size() < length) return 0;
  std::uint32_t point = lead & (0x7fU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xc0U) != 0x80) return 0;
    point = point << 6 | (next & 0x3fU);
  }
  constexpr std::array<std::uint32_t, 5> kSmallest{0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = point >= 0xd800 && point <= 0xdfff;
  return point < kSmallest[length] || point > 0x10ffff || surrogate ? 0 : length;
}

bool is_control(std::string_view sequence) {
  const auto lead = static_cast<unsigned char>(sequence[0]);
  return lead < 0x20 || lead == 0x7f ||
         (lead == 0xc2 && static_cast<unsigned char>(sequence[1]) < 0xa0);
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> costs(to.size() + 1);
  std::iota(costs.begin(), costs.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = costs[0]++;
    for (std::size_t j = 1; j <= to.size(); ++j) {
      const std::size_t replace = diagonal + (letter == to[j - 1] ? 0 : 1);
      diagonal = costs[j];
      costs[j] = std::min({replace, costs[j] + 1, costs[j - 1] + 1});
    }
  }
  return costs.back();
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const std::size_t length = sequence_length(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string printable(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string result;
  while (!text.empty()) {
    const std::size_t length = sequence_length(text);
    if (length == 0 || is_control(text)) {
      const auto byte = static_cast<unsigned char>(text[0]);
      result += {'\\', 'x', kDigits[byte >> 4U], kDigits[byte & 15U]};
      text.remove_prefix(1);
    } else {
      result += text.substr(0, length);
      text.remove_prefix(length);
    }
  }
  return result;
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 300;
  return concat("'", printable(text.substr(0, kLongest)), text.size() > kLongest ? "...'" : "'");
}

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

std::string join(const std::vector<std::string>& names, std::string_view separator) {
  std::string result;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (i > 0) result += separator;
    result += names[i];
  }
  return result;
}

const std::string& nearest(std::string_view name, const std::vector<std::string>& candidates) {
  const std::string wanted = lowercase(name.substr(0, 256));
  return *std::min_element(candidates.begin(), candidates.end(), [&](auto& one, auto& other) {
    return edit_distance(wanted, one) < edit_distance(wanted, other);
  });
}

std::string format_shape(const std::vector<std::uint64_t>& shape) {
  std::vector<std::string> extents;
  extents.reserve(shape.size());
  for (const std::uint64_t extent : shape) extents.push_back(std::to_string(extent));
  return concat("(", join(extents), shape.size() == 1 ? ",)" : ")");
}

std::string format_bytes(std::uint64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1024; amount /= 1024) ++unit;
  return concat(std::setprecision(4), amount, " ", kUnits[unit]);
}

std::optional<std::uint64_t> parse_bytes(std::string_view text) {
  const std::map<std::string, double> units{
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  const auto start = std::min(text.find_first_not_of(' '), text.size());
  const char* const end = text.data() + text.size();
  double amount = 0;
  const auto [rest, problem] =
      std::from_chars(text.data() + start, end, amount, std::chars_format::fixed);
  if (problem != std::errc()) return std::nullopt;
  std::string suffix = lowercase({rest, end});
  std::erase(suffix, ' ');
  const auto unit = units.find(suffix);
  if (unit == units.end()) return std::nullopt;
  amount *= unit->second;
  if (!(amount >= 0 && amount < 0x1p63)) return std::nullopt;
  return static_cast<std::uint64_t>(amount);
}

}  // namespace embank
