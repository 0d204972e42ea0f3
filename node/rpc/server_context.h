#pragma once

#include <kj/timer.h>

#include <unordered_map>

#include "core/model/access.h"
#include "net/listening.h"
#include "node/dispatch/flight_budget.h"
#include "node/dispatch/traffic.h"
#include "node/rpc/polling_loop.h"

namespace embank {

class ClientConnection;

// What all connections of a node share. It must outlive their calls.
struct ServerContext {
  ServerContext(const Tokens& secrets, std::uint64_t max_bytes_in_flight, Traffic& counters,
                kj::Timer& clock, std::function<void(const std::string&)> log_warning,
                std::function<void(const std::string&)> log_info)
      : tokens(secrets),
        traffic(counters),
        timer(clock),
        warn(std::move(log_warning)),
        inform(std::move(log_info)),
        budget(max_bytes_in_flight),
        relay_budget(max_bytes_in_flight) {}

  void note(Traffic::Refusal reason, std::string text) {
    traffic.refusals[reason].add();
    if (const auto passed = warnings[reason].pass(std::move(text))) warn(*passed);
  }

  const Tokens& tokens;
  Traffic& traffic;
  kj::Timer& timer;
  std::function<void(const std::string&)> warn;
  std::function<void(const std::string&)> inform;
  PollingLoop loop;
  std::uint64_t version = 0;  // Of the latest reply.
  bool is_stopping = false;
  std::unordered_map<std::uint64_t, ClientConnection*> links;  // By their ids.
  FlightBudget budget;
  // A call that the node routes comes back to it in parts, which must not wait for that same call.
  FlightBudget relay_budget;
  std::array<RareWarning, Traffic::kRefusalNames.size()> warnings;
};

}  // namespace embank
