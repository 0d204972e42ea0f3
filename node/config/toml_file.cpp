#include "node/config/toml_file.h"

#include <toml++/toml.h>

#include <fstream>

#include "core/model/errors.h"

namespace embank {
namespace {

using KeyPath = OptionError::Path;

constexpr std::size_t kMaxDepth = 16;

std::string read_text(const std::filesystem::path& path, const std::string& name) {
  constexpr std::size_t kMaxBytes = std::size_t{16} << 20;
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 4096> block{};
  while (file && text.size() <= kMaxBytes) {
    file.read(block.data(), block.size());
    text.append(block.data(), static_cast<std::size_t>(file.gcount()));
  }
  if (text.size() > kMaxBytes) throw invalid_argument(name, ": too large for a configuration");
  if (!file.eof()) {
    throw invalid_argument("cannot read ", name, ": ", std::generic_category().message(errno));
  }
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw invalid_argument(name, ":1: the file is UTF-16, and TOML must be saved as UTF-8");
  }
  return text;
}

// The end of the string or comment that starts at `at`.
std::size_t end_of_quoted(std::string_view text, std::size_t at) {
  const char mark = text[at];
  if (mark == '#') return text.find('\n', at);
  const std::string three(3, mark);
  const std::string_view closing(three.data(), text.substr(at).starts_with(three) ? 3 : 1);
  for (at += closing.size(); at < text.size(); ++at) {
    // A long string may have one or two marks of its own before the closing ones.
    if (text.substr(at).starts_with(closing))
      return closing.size() == 1 ? at + 1 : text.find_first_not_of(mark, at);
    if (mark == '"' && text[at] == '\\') ++at;
  }
  return at;
}

// toml++ bounds the nesting of brackets, but not that of a.b.c, and frees its tables recursively.
void check_dotted_keys(std::string_view text, const std::string& name) {
  std::size_t dots = 0;
  for (std::size_t at = 0; at < text.size();) {
    const char letter = text[at];
    if (letter == '=' || letter == ',' || letter == '\n') dots = 0;
    if (letter == '.' && ++dots == kMaxDepth) {
      throw invalid_argument(name, ":", 1 + std::ranges::count(text.substr(0, at), '\n'),
                             ": a key has more than ", kMaxDepth, " parts");
    }
    at = letter == '"' || letter == '\'' || letter == '#' ? end_of_quoted(text, at) : at + 1;
  }
}

// TOML knows only true and false, and people also write True and FALSE.
std::string with_lower_booleans(std::string text) {
  for (std::size_t at = 0; at < text.size();) {
    const char letter = text[at];
    at = letter == '"' || letter == '\'' || letter == '#' ? end_of_quoted(text, at) : at + 1;
    if (letter != '=') continue;
    at = std::min(text.size(), text.find_first_not_of(" \t", at));
    for (const std::string_view word : {"true", "false"}) {
      if (lowercase(text.substr(at, word.size())) == word) text.replace(at, word.size(), word);
    }
  }
  return text;
}

// Converts a value to JSON, and notes in `lines` where each key and each element of a list begins.
Json convert(const toml::node& node, const KeyPath& path, std::map<KeyPath, std::size_t>& lines) {
  if (path.size() > kMaxDepth) throw OptionError(path, "is nested too deeply");
  if (const toml::table* table = node.as_table()) {
    // toml++ sorts keys by name. Tables are created, and errors found, in the file's order.
    std::vector<std::pair<const toml::key*, const toml::node*>> entries;
    for (const auto& [key, value] : *table) entries.emplace_back(&key, &value);
    std::stable_sort(entries.begin(), entries.end(), [](const auto& one, const auto& other) {
      return one.first->source().begin < other.first->source().begin;
    });
    // The keys are distinct, and inserting by key would search all the earlier ones.
    Json::object_t object;
    object.reserve(entries.size());
    for (const auto& [key, value] : entries) {
      KeyPath child = path;
      child.emplace_back(key->str());
      lines.try_emplace(child, key->source().begin.line);
      object.emplace_back(child.back(), convert(*value, child, lines));
    }
    return object;
  }
  if (const toml::array* array = node.as_array()) {
    Json list = Json::array();
    for (const toml::node& element : *array) {
      KeyPath child = path;
      child.push_back(OptionError::element(list.size()));
      lines.try_emplace(child, element.source().begin.line);
      list.push_back(convert(element, child, lines));
    }
    return list;
  }
  if (node.is_integer()) return node.as_integer()->get();
  if (node.is_floating_point()) return node.as_floating_point()->get();
  if (node.is_boolean()) return node.as_boolean()->get();
  if (node.is_string()) return node.as_string()->get();
  throw OptionError(path, "is a date or a time, which no key takes");
}

}  // namespace

TomlFile::TomlFile(const std::filesystem::path& path) : name_(printable(path.string())) {
  try {
    std::string text = read_text(path, name_);
    check_dotted_keys(text, name_);
    root_ = convert(toml::parse(with_lower_booleans(std::move(text))), {}, lines_);
  } catch (const toml::parse_error& error) {
    throw invalid_argument(name_, ":", error.source().begin.line, ": ",
                           printable(error.description()));
  } catch (const OptionError& error) {
    throw invalid_argument(describe(error));
  }
}

std::string TomlFile::describe(const OptionError& error) const {
  KeyPath path;
  for (const std::string& step : error.path()) {
    path.push_back(step);
    if (lines_.contains(path)) continue;
    path.pop_back();
    if (!OptionError::is_element(step)) break;  // One table may stand for a list of one.
  }
  return concat(name_, ":", path.empty() ? 1 : lines_.at(path), ": ", error.what());
}

std::string toml_string(const std::string& text) {
  std::ostringstream quoted;
  quoted << toml::toml_formatter(toml::value(text), toml::format_flags::allow_unicode_strings);
  return quoted.str();
}

}  // namespace embank
