#pragma once

#include <map>

#include "actors/call.h"
#include "base/thread_pool.h"

namespace embank {

class Transport;

// Does the routing for clients that do none, such as one generated from the schema. It is a client
// of the cluster itself. For one thread, but a call's `on_done` runs on any.
class Relay {
 public:
  struct Turn;
  // Keeps the changes of one connection in their order.
  using Order = std::map<std::optional<std::uint32_t>, std::shared_ptr<Turn>>;

  Relay(const StoreSettings& settings, std::shared_ptr<Transport> router);
  // Interrupts the calls, and waits for them.
  ~Relay();

  void submit(const AnyCall& call, Order& order);

 private:
  struct Shared;

  const bool has_rounds_;
  std::shared_ptr<Shared> shared_;
  ThreadPool threads_;
};

}  // namespace embank
