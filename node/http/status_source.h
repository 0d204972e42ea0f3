#pragma once

#include <mutex>

#include "actors/call.h"

namespace embank {

class Transport;

// Answers the status server's questions, from before the store is loaded until after it has
// stopped. Safe for many threads.
class StatusSource {
 public:
  using Submit = std::function<void(AnyCall)>;

  // `router` reaches the nodes of a cluster, and is null for a node that is alone.
  void open(Submit submit, std::shared_ptr<Transport> router);
  // Once this returns, `submit` is no longer called.
  void close();

  // Each of these may take two seconds, and throws Error if the node does not serve because it is
  // loading, stopping or cut off.
  void check_ready();
  // Lists only this node's shards.
  Description own_shards();
  // Includes the other nodes of a cluster, and their shards.
  Description whole_store();
  // Oldest first. It also throws if the store keeps none.
  std::vector<CheckpointInfo> checkpoints();

 private:
  template <class Request>
  typename Request::Reply ask_here(const Request& request, Clock::duration patience);
  template <class Request>
  typename Request::Reply ask_store(const Request& request);

  std::mutex mutex_;
  Submit submit_;
  std::shared_ptr<Transport> router_;
  const char* why_closed_ = "the store is being loaded";
};

}  // namespace embank
