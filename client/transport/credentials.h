#pragma once

#include <memory>
#include <string>

namespace embank {

class Tls;
struct ClientOptions;

// How a client and the nodes come to trust each other.
struct Credentials {
  std::string token;  // Empty for none.
  std::shared_ptr<const Tls> tls;

  // Takes from the environment what the options leave out. Throws Error.
  static Credentials from(const ClientOptions& options);
};

}  // namespace embank
