#include "node/http/exposition.h"

#include <array>
#include <charconv>
#include <vector>

namespace embank {
namespace {

// Formats a number as Prometheus's own clients do, because queries select a bucket by that text.
std::string shortest_decimal(double value) {
  std::array<char, 32> digits{};
  const auto format = value < 1e-4 || value >= 1e21 ? std::chars_format::general  //
                                                    : std::chars_format::fixed;
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value, format).ptr};
}

void append_label_value(std::string& text, std::string_view value) {
  for (const char byte : value) {
    if (byte == '\\' || byte == '"' || byte == '\n') text += '\\';
    text += byte == '\n' ? 'n' : byte;
  }
}

}  // namespace

void Exposition::sample(double value, Labels labels) {
  line("", labels, shortest_decimal(value));
}

void Exposition::buckets(std::span<const double> bounds, std::span<const std::uint64_t> counts,
                         double sum, Labels labels) {
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    const std::string bound = i < bounds.size() ? shortest_decimal(bounds[i]) : "+Inf";
    std::vector<Label> with_bound(labels);
    with_bound.push_back({"le", bound});
    total += counts[i];
    line("_bucket", with_bound, std::to_string(total));
  }
  line("_sum", labels, shortest_decimal(sum));
  line("_count", labels, std::to_string(total));
}

Exposition& Exposition::family(std::string_view type, std::string_view name,
                               std::string_view help) {
  family_ = name;
  text_.append("# HELP ").append(name).append(" ").append(help).append("\n");
  text_.append("# TYPE ").append(name).append(" ").append(type).append("\n");
  return *this;
}

void Exposition::line(std::string_view suffix, std::span<const Label> labels,
                      std::string_view value) {
  text_.append(family_).append(suffix);
  for (const Label& label : labels) {
    text_.append(&label == labels.data() ? "{" : ",").append(label.name).append("=\"");
    append_label_value(text_, label.value);
    text_ += '"';
  }
  text_.append(labels.empty() ? " " : "} ").append(value).append("\n");
}

}  // namespace embank
