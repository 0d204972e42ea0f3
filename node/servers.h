#pragma once

#include <kj/async-io.h>

#include <atomic>

#include "net/tls.h"
#include "node/config/config.h"
#include "node/dispatch/dispatcher.h"
#include "node/http/status_server.h"

namespace embank {

// A node's RPC and HTTP servers. RPC's connections are accepted on the calling thread. HTTP is
// served from the start, so that probes are answered while the store is loaded.
class Servers {
 public:
  // Throws Error if it cannot listen. The arguments must outlive it.
  Servers(const NodeConfig& config, const StoreSettings& settings);

  const Address& address() const { return address_; }
  StatusSource& status_source() { return status_source_; }

  // Tells standard output and systemd that the node serves, as soon as the threads for clients run
  // too. Any thread may call it.
  void announce_ready();

  // Serves clients until SIGTERM or SIGINT. `shut_down` ends the calls that wait. `consequence`
  // is added to the log's line about the stop.
  void answer_until_signal(NodeParts node, const std::function<void()>& shut_down,
                           std::string_view consequence = {});

 private:
  const NodeConfig& config_;
  kj::AsyncIoContext io_ = kj::setupAsyncIo();
  std::optional<Tls> tls_;
  kj::Own<kj::ConnectionReceiver> listener_;
  Address address_;
  Traffic traffic_;
  StatusSource status_source_;
  std::optional<StatusServer> http_;
  std::atomic<int> steps_until_ready_ = 2;
};

}  // namespace embank
