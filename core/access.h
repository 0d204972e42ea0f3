#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace embank {

enum class Rights : std::uint8_t { none, read, write };

// A node's secrets. Never put one into a message.
struct Tokens {
  std::string write;  // If it is empty, everybody may do everything.
  std::string read;   // May be empty.

  // Its time does not depend on how much of a guess is right.
  Rights rights_of(std::string_view offered) const;
};

// Without the white space round it, or a byte order mark.
std::string_view bare_token(std::string_view text);

// Throws Error, which does not name the file and shows nothing of what it holds.
std::string read_token_file(const std::string& path);

// Paths of PEM files, or empty.
struct TlsFiles {
  std::string cert_file;
  std::string key_file;
  std::string ca_file;
};

}  // namespace embank
