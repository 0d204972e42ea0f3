#pragma once

#include <kj/async-io.h>

#include <chrono>
#include <memory>
#include <optional>

#include "base/fork.h"
#include "core/model/access.h"

struct ssl_ctx_st;

namespace kj {
class TlsContext;
}

namespace embank {

// The ForkGuard for a client's calls that may reach OpenSSL. OpenSSL takes a lock once more when a
// thread that used it ends, and this has that happen under a guard too.
class OpenSslGuard : ForkGuard {
 public:
  OpenSslGuard();
};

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

  struct Certificate {
    // The earliest expiry of all the certificates in the file, which may hold a chain.
    std::chrono::sys_seconds expires;
    bool names_host = false;
  };
  // Only for a server, since a client has no certificate.
  Certificate certificate(const std::string& host = {}) const;

  using Stream = kj::Own<kj::AsyncIoStream>;
  kj::Promise<Stream> accept(Stream socket) const;
  // The other end's certificate must name `host`, which may be an IP address.
  kj::Promise<Stream> connect(Stream socket, const std::string& host) const;

 private:
  std::unique_ptr<kj::TlsContext> context_;
};

// For a server that has an OpenSSL context of its own, as Asio does. The context then shows the
// certificate, and speaks TLS 1.2 or later. Throws Error, which names the file.
void present_certificate(ssl_ctx_st* context, const TlsFiles& files);

// What TLS objected to, or nothing if the connection merely broke.
std::optional<std::string> tls_objection(const kj::Exception& failure);

}  // namespace embank
