#pragma once

#include <chrono>
#include <memory>

#include "base/fork.h"
#include "core/model/access.h"
#include "net/tls_channel.h"

struct ssl_ctx_st;

namespace embank {

// The ForkGuard for a client's calls that may reach OpenSSL. OpenSSL takes a lock once more when a
// thread that used it ends, and this has that happen under a guard too.
class OpenSslGuard : ForkGuard {
 public:
  OpenSslGuard();
};

// The certificates and settings for TLS channels. Safe for many threads.
class Tls {
 public:
  enum class Role : std::uint8_t {
    client,  // Trusts ca_file.
    server,  // Shows its certificate.
    peer,    // Does both, at either end.
  };

  // Throws Error, which names the file.
  Tls(Role role, const TlsFiles& files);

  struct Certificate {
    // The earliest expiry of all the certificates in the file, which may hold a chain.
    std::chrono::sys_seconds expires;
    bool names_host = false;
  };
  // Only for a server, since a client has no certificate.
  Certificate certificate(const std::string& host = {}) const;

  // The handshake happens as the channel is opened or used.
  kj::Own<Channel> accept(kj::Own<Channel> plain) const;
  // The other end's certificate must name `host`, which may be an IP address.
  kj::Own<Channel> connect(kj::Own<Channel> plain, const std::string& host) const;

 private:
  std::shared_ptr<ssl_ctx_st> context_;
};

// For a server that has an OpenSSL context of its own, as Asio does. The context then shows the
// certificate, and speaks TLS 1.2 or later. Throws Error, which names the file.
void present_certificate(ssl_ctx_st* context, const TlsFiles& files);

}  // namespace embank
