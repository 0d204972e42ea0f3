#pragma once

#include <filesystem>
#include <map>

#include "core/specs/options.h"

namespace embank {

// A TOML file as JSON, which remembers the line of each key.
class TomlFile {
 public:
  // Throws Error, which names the file and the line.
  explicit TomlFile(const std::filesystem::path& path);

  const Json& root() const { return root_; }

  // "FILE:LINE: KEY PROBLEM", with the line of the key or else of its nearest parent.
  std::string describe(const OptionError& error) const;

 private:
  std::string name_;
  Json root_;
  std::map<OptionError::Path, std::size_t> lines_;
};

std::string toml_string(const std::string& text);

}  // namespace embank
