#pragma once

#include "core/cluster/address.h"
#include "core/model/access.h"
#include "node/http/messages.h"

namespace embank {

// HTTP/1.1 on one thread, with a bound on sockets, memory and every wait for a client. With TLS,
// the port takes both encrypted and plain connections.
class HttpServer {
 public:
  // It runs on the server's thread, and must not block. A `Respond` must not outlive the server.
  using Handler = std::function<void(const HttpRequest&, Respond)>;

  virtual ~HttpServer() = default;

  virtual std::uint16_t port() const = 0;

  virtual void start(Handler handler) = 0;
  // Once this returns, the handler is no longer called, and responses are dropped.
  virtual void stop() = 0;
};

// `tls` may be null. Throws Error if it cannot listen, or use the files.
std::unique_ptr<HttpServer> listen_for_http(const Address& address, const TlsFiles* tls);

}  // namespace embank
