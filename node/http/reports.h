#pragma once

#include "core/model/access.h"
#include "node/dispatch/traffic.h"
#include "node/http/status_source.h"

namespace embank {

// What the status server reports on. The references must outlive it.
struct HttpParts {
  const StoreSettings& settings;
  const Tokens& tokens;
  const TlsFiles* tls;  // Null for none.
  const Traffic& traffic;
  StatusSource& source;
  // Set if the node has a certificate, even if only its peer port uses it.
  std::optional<std::chrono::sys_seconds> certificate_expires;
};

inline bool has_limit(const MemoryStatus& memory) {
  return memory.limit != 0 && memory.limit != ~std::uint64_t{0};
}

// Prometheus's text format, version 0.0.4. It blocks on the source, and leaves out what a node that
// is not ready cannot tell. `start_time` is in Unix time.
std::string metrics_text(const HttpParts& node, double start_time);

// Nodes, tables and checkpoints, for the status page. It blocks on the source.
std::string store_json(const HttpParts& node);

// This node's counters, for the page. It never blocks, so the plots go on while the store is slow.
std::string traffic_json(const Traffic& traffic, double start_time);

}  // namespace embank
