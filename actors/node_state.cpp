#include "actors/node_state.h"

namespace embank {

void NodeState::fail(const Error& reason) {
  if (failure) return;
  failure = Error(reason.kind(), named(reason.what()));
  context.warn(reason.what());
}

std::optional<Error> NodeState::stop_reason() const {
  if (failure || !shutting_down) return failure;
  // The kind `outdated` makes a cluster's clients wait for the node to come back.
  return Error(settings.cluster.is_single() ? ErrorKind::unavailable : ErrorKind::outdated,
               describe_self() + " is shutting down");
}

std::optional<Error> NodeState::rollback_since(Stamp seen) const {
  const History& history = identity.history;
  const bool same_epoch = seen.epoch == epoch();
  if (seen.epoch == 0 || (same_epoch ? seen.version <= version() : history.contains(seen))) {
    return std::nullopt;
  }
  const Version back_to = same_epoch ? version() : history.went_back_to(seen);
  const std::string node =
      settings.cluster.is_single() ? "node " + quote(settings.node_name) : "the cluster";
  const std::string text =
      same_epoch ? concat("this client has seen version ", seen.version,
                          ", but the store is at version ", back_to)
      : back_to == 0 && history.epochs.size() == 1
          ? node + " started afresh: the store went back to version 0, and its tables are lost"
          : concat(node, " was restored or restarted: the store went back to version ", back_to,
                   ", and this client has seen version ", seen.version);
  return Error(ErrorKind::rolled_back, text, back_to, epoch());
}

std::string NodeState::named(const std::string& text) const {
  return settings.cluster.is_single() ? text : describe_self() + ": " + text;
}

}  // namespace embank
