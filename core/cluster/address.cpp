#include "core/cluster/address.h"

#include <arpa/inet.h>

#include <charconv>

#include "core/model/errors.h"

namespace embank {

Address Address::parse(std::string_view text) {
  const auto refuse = [&](const char* why) {
    return invalid_argument(quote(text), " is not an address like 127.0.0.1:7400: ", why);
  };
  const std::size_t first = text.find_first_not_of(" \t");
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) throw refuse("it has no port");

  Address address;
  const char* const end = text.data() + text.find_last_not_of(" \t") + 1;
  const auto [rest, problem] = std::from_chars(text.data() + colon + 1, end, address.port);
  if (problem != std::errc() || rest != end) throw refuse("the port must be 0 to 65535");

  std::string_view host = text.substr(first, colon - first);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  if (host.empty()) throw refuse("it has no host");
  address.host = lowercase(host);
  if (address.host.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789.-_:%") !=
      std::string::npos) {
    throw refuse("the host has a character that no host has");
  }
  if (!bracketed && host.find(':') != std::string_view::npos) {
    throw refuse("an IPv6 host goes in brackets");
  }
  return address;
}

std::string Address::to_string() const {
  return host.find(':') == std::string::npos ? concat(host, ":", port)
                                             : concat("[", host, "]:", port);
}

bool Address::is_loopback() const {
  in_addr v4{};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == 127;
  in6_addr v6{};
  if (inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return host == "localhost";
}

}  // namespace embank
