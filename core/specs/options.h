// Reads options from JSON, which is also what TOML files and Python keywords are turned into.
// Everything here throws OptionError.
#pragma once

#include <nlohmann/json.hpp>

#include <chrono>

#include "base/text.h"
#include "core/specs/spec_rules.h"

namespace embank {

using Json = nlohmann::ordered_json;

Json parse_json(std::string_view text);
// Like parse_json, but with no limit on the length, as for a file.
Json parse_long_json(std::string_view text);
// The two functions above refuse such a text, because copying or comparing JSON recurses.
bool is_nested_too_deeply(std::string_view text);

// Never throws, whatever bytes the strings hold.
std::string to_text(const Json& value, int indent = -1);

template <class T, class Write = std::identity>
Json or_null(const std::optional<T>& value, Write write = {}) {
  return value ? Json(write(*value)) : Json();
}

double as_number(const Json& value);
bool as_bool(const Json& value);
std::string as_string(const Json& value);
std::uint64_t as_count(const Json& value, std::uint64_t lowest, std::uint64_t highest);
std::uint64_t as_natural(const Json& value);
// A number of bytes, or a text like "2GiB".
std::uint64_t as_bytes(const Json& value);
// A number of seconds, a text like "10m", or "never", which gives nothing.
std::optional<std::chrono::milliseconds> as_interval(const Json& value);
// The index of a name among `choices`. Letter case, spaces and underscores do not matter.
std::size_t as_choice(const Json& value, const std::vector<std::string>& choices);

// The keys of one JSON object. A null value counts as absent.
class Options {
 public:
  // Refuses a key that is not among `keys`, and names the nearest that is.
  Options(const Json& object, const std::vector<std::string>& keys);

  // Calls read(value) if the key is present.
  template <class Read>
  void with(const std::string& key, Read&& read) const {
    if (has(key)) within(key, [&] { read(object_.at(key)); });
  }

  bool has(const std::string& key) const;
  void read(const std::string& key, bool& target) const { read(key, target, as_bool); }

  // Sets the target to convert(value) if the key is present.
  template <class Target, class Value>
  void read(const std::string& key, Target& target, Value (*convert)(const Json&)) const {
    with(key, [&](const Json& value) { target = convert(value); });
  }

  template <class Count>
  void read_count(const std::string& key, Count& target, std::uint64_t lowest,
                  std::uint64_t highest = ~std::uint64_t{0}) const {
    with(key, [&](const Json& value) { target = Count(as_count(value, lowest, highest)); });
  }

  template <class Enum>
  void read(const std::string& key, const std::vector<std::string>& names, Enum& target) const {
    with(key, [&](const Json& value) { target = static_cast<Enum>(as_choice(value, names)); });
  }

 private:
  const Json& object_;
};

void require_object(const Json& value);

}  // namespace embank
