#pragma once

#include <kj/async-io.h>

#include <memory>
#include <optional>

#include "core/model/access.h"

namespace kj {
class TlsContext;
}

namespace embank {

// TLS for KJ's streams. Safe for many threads.
class Tls {
 public:
  enum class Role : std::uint8_t {
    client,  // Trusts ca_file.
    server,  // Shows its certificate.
    peer,    // Does both, at either end.
  };

  // Throws Error, which names the file.
  Tls(Role role, const TlsFiles& files);
  ~Tls();

  using Stream = kj::Own<kj::AsyncIoStream>;
  kj::Promise<Stream> accept(Stream socket) const;
  // The other end's certificate must name `host`, which may be an IP address.
  kj::Promise<Stream> connect(Stream socket, const std::string& host) const;

 private:
  std::unique_ptr<kj::TlsContext> context_;
};

// What TLS objected to, or nothing if the connection merely broke.
std::optional<std::string> tls_objection(const kj::Exception& failure);

}  // namespace embank
