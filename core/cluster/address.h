#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace embank {

struct Address {
  std::string host;
  std::uint16_t port = 0;

  // Reads "HOST:PORT" or "[IPV6]:PORT". Throws Error.
  static Address parse(std::string_view text);

  std::string to_string() const;

  // Judged by the text alone: "localhost", 127.0.0.0/8 or ::1.
  bool is_loopback() const;
};

}  // namespace embank
