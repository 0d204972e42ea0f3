#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace embank {

inline constexpr std::size_t kLongestToken = 4096;

enum class Rights : std::uint8_t { none, read, write };

// A node's secrets. Never put one into a message.
struct Tokens {
  std::string write;  // If it is empty, everybody may do everything.
  std::string read;   // May be empty.

  // Takes the same time however much of a guess is right.
  Rights rights_of(std::string_view offered) const;
};

// The token without surrounding white space, and without a byte order mark.
std::string_view bare_token(std::string_view text);

// `given_as` names the key or flag in errors. An error never shows what the file holds.
std::string read_token_file(std::string_view given_as, const std::string& path);

// Paths of PEM files, or empty.
struct TlsFiles {
  std::string cert_file;
  std::string key_file;
  std::string ca_file;
};

}  // namespace embank
