#pragma once

#include "core/model/access.h"
#include "core/model/address.h"
#include "node/http/messages.h"

namespace embank {

// HTTP/1.1 on one thread, with a bound on sockets, memory and every wait for a client. With TLS,
// the port takes both encrypted and plain connections.
class HttpServer {
 public:
  // It runs on the server's thread, and must not block. A `Respond` must not outlive the server.
  using Handler = std::function<void(const HttpRequest&, Respond)>;

  // Throws Error if it cannot listen, or use the files.
  HttpServer(const Address& address, const TlsFiles* tls, std::size_t most_connections);
  ~HttpServer();

  std::uint16_t port() const;

  void start(Handler handler);
  // Once this returns, the handler is no longer called, and responses are dropped.
  void stop();

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace embank
