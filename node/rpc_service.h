#pragma once

#include <capnp/rpc-twoparty.h>

#include "actors/engine.h"
#include "schemas/wire.h"

namespace embank {

// One client's socket, as its service sees it.
class ClientLink final : private kj::TaskSet::ErrorHandler {
 public:
  explicit ClientLink(kj::Own<kj::AsyncIoStream> socket);
  ~ClientLink() noexcept(false) = default;

  const PooledMessageStream& messages() const { return messages_; }
  capnp::TwoPartyVatNetwork& network() { return network_; }

  // A reply refers to large arrays in place, and is written some time after its handler returns.
  void keep_until_sent(std::shared_ptr<const void> arrays);

 private:
  void taskFailed(kj::Exception&&) override {}

  kj::Own<kj::AsyncIoStream> socket_;
  PooledMessageStream messages_;
  capnp::TwoPartyVatNetwork network_;
  kj::TaskSet keeping_;
};

// The schema's Store for one connection. Calls may outlive the link, but not the engine.
schema::Store::Client make_rpc_service(Engine& engine, const StoreSettings& settings,
                                       std::weak_ptr<ClientLink> link);

}  // namespace embank
