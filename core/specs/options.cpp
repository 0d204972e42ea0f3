#include "core/specs/options.h"

#include <charconv>

#include <algorithm>
#include <cmath>

namespace embank {
namespace {

OptionError wrong_value(std::string_view wanted, const Json& value) {
  // JSON has no text for NaN and infinity.
  const bool unprintable = value.is_number_float() && !std::isfinite(value.get<double>());
  const std::string given = unprintable ? concat(value.get<double>()) : to_text(value);
  return {{}, concat("must be ", wanted, ", not ", printable(given.substr(0, 80)))};
}

std::string squeezed(std::string_view name) {
  std::string result = lowercase(name);
  std::erase_if(result, [](char letter) { return letter == '_' || letter == ' '; });
  return result;
}

}  // namespace

// The JSON parser's own hook for limiting depth takes quadratic time on a long list.
bool is_nested_too_deeply(std::string_view text) {
  constexpr int kMaxDepth = 16;
  std::int64_t depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '\\') ++i;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if (letter == ']' || letter == '}') --depth;
    if ((letter == '[' || letter == '{') && ++depth > kMaxDepth) return true;
  }
  return false;
}

Json parse_json(std::string_view text) {
  constexpr std::size_t kMaxBytes = 64 << 10;
  if (text.size() > kMaxBytes) throw OptionError({}, "the options are longer than 64 KiB");
  return parse_long_json(text);
}

Json parse_long_json(std::string_view text) {
  if (is_nested_too_deeply(text)) throw OptionError({}, "the options are nested too deeply");
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    throw OptionError({}, concat("the options are not JSON: ", printable(error.what())));
  }
}

std::string to_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

double as_number(const Json& value) {
  if (!value.is_number()) throw wrong_value("a number", value);
  return value.get<double>();
}

bool as_bool(const Json& value) {
  if (!value.is_boolean()) throw wrong_value("true or false", value);
  return value.get<bool>();
}

std::string as_string(const Json& value) {
  if (!value.is_string()) throw wrong_value("a text in quotes", value);
  return value.get<std::string>();
}

std::uint64_t as_count(const Json& value, std::uint64_t lowest, std::uint64_t highest) {
  const bool natural =
      value.is_number_unsigned() || (value.is_number_integer() && value.get<std::int64_t>() >= 0);
  if (!natural || value.get<std::uint64_t>() < lowest || value.get<std::uint64_t>() > highest) {
    throw wrong_value(concat("a whole number from ", lowest, " to ", highest), value);
  }
  return value.get<std::uint64_t>();
}

std::uint64_t as_natural(const Json& value) {
  return as_count(value, 0, ~std::uint64_t{0});
}

std::uint64_t as_bytes(const Json& value) {
  const auto bytes = parse_bytes(value.is_string() ? value.get<std::string>() : to_text(value));
  if (!bytes || *bytes == 0) throw wrong_value("a size like \"512MiB\" or \"2GiB\"", value);
  return *bytes;
}

std::optional<std::chrono::milliseconds> as_interval(const Json& value) {
  const std::map<std::string, double> units{{"ms", 1e-3}, {"s", 1},    {"m", 60},
                                            {"min", 60},  {"h", 3600}, {"d", 86400}};
  constexpr double kLongest = 10 * 365 * 86400.0;
  double seconds = value.is_number() ? value.get<double>() : 0;
  if (value.is_string()) {
    std::string text = lowercase(value.get<std::string>());
    std::erase(text, ' ');
    if (text == "never") return std::nullopt;
    const char* const unit = std::from_chars(text.data(), text.data() + text.size(), seconds).ptr;
    seconds *= units.contains(unit) ? units.at(unit) : 0;
  }
  if (!(seconds >= 1e-3 && seconds <= kLongest)) {
    throw OptionError({}, concat(R"(must be a time like "30s", "10m" or "2h", or "never", not )",
                                 to_text(value)));
  }
  return std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

std::size_t as_choice(const Json& value, const std::vector<std::string>& choices) {
  if (!value.is_string()) throw wrong_value(concat("one of ", join(choices)), value);
  const auto given = value.get<std::string>();
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if (squeezed(choices[i]) == squeezed(given)) return i;
  }
  throw OptionError({}, concat("must be one of ", join(choices), ", not ", quote(given),
                               "; did you mean ", quote(nearest(given, choices)), "?"));
}

void require_object(const Json& value) {
  if (!value.is_object()) throw wrong_value("a table of keys and values", value);
}

Options::Options(const Json& object, const std::vector<std::string>& keys) : object_(object) {
  require_object(object);
  for (const auto& item : object.items()) {
    if (std::find(keys.begin(), keys.end(), item.key()) != keys.end()) continue;
    throw OptionError({item.key()}, concat("is an unknown key; did you mean ",
                                           quote(nearest(item.key(), keys)), "?"));
  }
}

bool Options::has(const std::string& key) const {
  const auto found = object_.find(key);
  return found != object_.end() && !found->is_null();
}

}  // namespace embank
