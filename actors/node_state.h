#pragma once

#include "actors/commit/catalog.h"
#include "actors/node_context.h"
#include "storage/wal/log_records.h"

namespace embank {

// Where a running node stands in its store's history, and whether it still serves. The coordinator
// owns it, and each of its parts reads it.
struct NodeState {
  const NodeContext& context;
  const Catalog& catalog;
  const StoreSettings& settings = context.settings;
  NodeIdentity identity;
  std::uint64_t folder_id = 0;    // The same on nodes that share their folder of checkpoints.
  std::uint64_t incarnation = 0;  // New with each start and each reload.
  std::optional<Error> failure;
  bool shutting_down = false;

  Version version() const { return catalog.version; }
  std::uint64_t epoch() const { return identity.history.current(); }
  Stamp stamp() const { return {epoch(), version()}; }

  // From now on every call is refused, with the first reason that was given.
  void fail(const Error& reason);
  bool is_stopping() const { return failure || shutting_down; }
  // The error for a call to a node that has failed or is shutting down.
  std::optional<Error> stop_reason() const;

  // The error for a client that has seen what this store no longer has. Only the lead can tell.
  std::optional<Error> rollback_since(Stamp seen) const;

  std::string describe_self() const { return settings.cluster.describe(settings.node); }
  std::string describe_lead() const { return settings.cluster.describe(settings.cluster.lead()); }
  // Puts the node's name before the text if there are several nodes.
  std::string named(const std::string& text) const;
};

}  // namespace embank
