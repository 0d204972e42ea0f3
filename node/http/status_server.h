#pragma once

#include "node/http/gate.h"
#include "node/http/reports.h"
#include "node/http/server.h"
#include "node/http/slow_route.h"

namespace embank {

// Serves /healthz, /readyz, /metrics and the status page, on threads of its own.
class StatusServer {
 public:
  // Throws Error if it cannot listen.
  StatusServer(const Address& address, HttpParts parts);
  // Once this returns, the source is no longer called.
  ~StatusServer() { server_->stop(); }

  std::uint16_t port() const { return server_->port(); }

 private:
  void add_routes();
  std::optional<HttpResponse> refusal_of(const HttpRequest& request) const;

  const HttpParts node_;
  const HttpGate gate_;
  const double start_time_;
  std::map<std::string_view, std::function<void(Respond)>> routes_;
  std::unique_ptr<HttpServer> server_;  // It outlives the slow routes, which respond to it.
  // Each has a thread, so that a page that waits for other nodes holds up no probe or scrape.
  SlowRoute readiness_;
  SlowRoute metrics_;
  SlowRoute store_;
};

}  // namespace embank
