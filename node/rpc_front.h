#pragma once

#include <kj/async-io.h>

#include <map>

#include "node/rpc_service.h"

namespace embank {

// Accepts clients, and gives each a service of its own.
class RpcFront final : private kj::TaskSet::ErrorHandler {
 public:
  // More wait in the listener's backlog.
  static constexpr std::size_t kMostClients = 16384;
  // Past this, over all clients, those that do not read their replies are dropped.
  static constexpr std::uint64_t kMostUnsentBytes = std::uint64_t{512} << 20;

  RpcFront(NodeParts node, kj::Timer& timer);

  // Never ends by itself.
  kj::Promise<void> accept_from(kj::ConnectionReceiver& listener);

 private:
  void admit(kj::Own<kj::AsyncIoStream> socket);
  kj::Promise<void> watch_readers();
  void taskFailed(kj::Exception&& failure) override;

  NodeParts node_;
  kj::Timer& timer_;
  std::map<ClientLink*, kj::Own<kj::PromiseFulfiller<void>>> droppers_;
  kj::TaskSet tasks_;
};

}  // namespace embank
