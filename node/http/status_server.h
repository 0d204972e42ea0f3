#pragma once

#include <functional>
#include <memory>

#include "core/model/access.h"
#include "core/model/address.h"
#include "core/model/requests.h"
#include "node/dispatch/traffic.h"

namespace embank {

// How the HTTP front learns of its node. It may call these on any thread. Each may take two
// seconds, and throws Error if the node does not serve: it is loading, stopping or cut off.
struct NodeView {
  std::function<void()> check_ready;
  // With this node's shards alone.
  std::function<Description()> own_shards;
  // With the other nodes of a cluster, and their shards.
  std::function<Description()> whole_store;
  // Oldest first. It also throws if the store keeps none.
  std::function<std::vector<CheckpointInfo>()> checkpoints;
};

// They must outlive the front.
struct HttpParts {
  const StoreSettings& settings;
  const Tokens& tokens;
  const TlsFiles* tls;  // Null for none.
  const Traffic& traffic;
  NodeView view;
  // Of the certificate that the node read at its start, even if only its peer port shows it.
  std::optional<std::chrono::sys_seconds> certificate_expires;
};

// Serves /healthz, /readyz, /metrics and the status page, on threads of its own.
class StatusServer {
 public:
  // It keeps at most this many sockets open.
  static constexpr std::size_t kMostConnections = 64;

  // Throws Error if it cannot listen.
  StatusServer(const Address& address, HttpParts parts);
  // Once this returns, the view is no longer called.
  ~StatusServer();

  std::uint16_t port() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace embank
