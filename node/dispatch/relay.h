#pragma once

#include <map>

#include "base/limits.h"
#include "client/transport/transport.h"
#include "node/dispatch/backend.h"
#include "node/dispatch/relay_threads.h"

namespace embank {

// Routes calls across the cluster for clients that do no routing, such as one generated from the
// schema. It acts as a client of the cluster itself. Thread-safe; a call's `on_done` runs on any
// thread.
class Relay {
 public:
  // Set, under the relay's mutex, when a call has ended.
  using IsOver = std::shared_ptr<bool>;
  // Keeps the changes of one connection in order. It holds the latest push of each rank that waits
  // for a round, and under the empty key the latest of all other changes.
  using Lane = std::optional<std::pair<std::uint64_t, std::uint32_t>>;  // A job and a rank.
  using Order = std::map<Lane, IsOver>;

  using Router = std::shared_ptr<Transport>;

  // Reads share `router`. Each client that makes changes gets one of its own from `make_router`, so
  // that the lead can tell from its connections whether that client is still there.
  Relay(const StoreSettings& settings, Router router, std::function<Router()> make_router)
      : training_(settings.training),
        router_(std::move(router)),
        make_router_(std::move(make_router)) {}
  // Interrupts the calls, and waits for them.
  ~Relay() { stopping_ = true; }

  void submit(const AnyCall& call, Order& order);
  // The connection with that order has closed.
  void forget(const Order& order);

 private:
  template <class Request>
  void run(Transport& router, Call<Request>& call, const std::vector<IsOver>& earlier,
           const RelayThreads::StepAside& step_aside);

  const TrainingSettings training_;
  const Router router_;
  const std::function<Router()> make_router_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<const Order*, Router> own_routers_;
  std::size_t calls_ = 0;
  std::atomic<bool> stopping_ = false;
  // A call mostly waits for the network, so more of them than cores keep the cores busy.
  RelayThreads threads_{4 * std::size_t{usable_cores()}};
};

}  // namespace embank
