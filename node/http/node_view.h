#pragma once

#include <functional>

#include "core/model/access.h"
#include "core/model/requests.h"
#include "node/dispatch/traffic.h"

namespace embank {

// How the status server asks about its node, from any thread. Each call may take two seconds, and
// throws Error if the node does not serve because it is loading, stopping or cut off.
struct NodeView {
  std::function<void()> check_ready;
  // Lists only this node's shards.
  std::function<Description()> own_shards;
  // Includes the other nodes of a cluster, and their shards.
  std::function<Description()> whole_store;
  // Oldest first. It also throws if the store keeps none.
  std::function<std::vector<CheckpointInfo>()> checkpoints;
};

// What the status server reports on. The references must outlive it.
struct HttpParts {
  const StoreSettings& settings;
  const Tokens& tokens;
  const TlsFiles* tls;  // Null for none.
  const Traffic& traffic;
  NodeView view;
  // Set if the node has a certificate, even if only its peer port uses it.
  std::optional<std::chrono::sys_seconds> certificate_expires;
};

inline bool has_limit(const MemoryStatus& memory) {
  return memory.limit != 0 && memory.limit != ~std::uint64_t{0};
}

}  // namespace embank
