#pragma once

#include <kj/async-io.h>

#include "node/rpc/connection_list.h"

namespace embank {

// The connections that one event loop serves. It checks their health, and closes those that do not
// log in.
class ConnectionGroup final : private kj::TaskSet::ErrorHandler {
 public:
  ConnectionGroup(ServerContext& context, kj::Timer& timer);

  // Serves the schema's Store on the link, once that is open, until the connection ends.
  void serve(ConnectionList::Admitted admitted, kj::Promise<ClientConnection::Link> link);

 private:
  struct Member {
    kj::TimePoint arrived;
    bool is_surplus = false;
    ClientConnection* connection = nullptr;  // Null during a handshake.
  };

  kj::Promise<void> converse(ConnectionList::Admitted admitted, ClientConnection::Link link);
  void forget(std::uint64_t number);
  kj::Promise<void> watch();
  void taskFailed(kj::Exception&& failure) override;

  ServerContext& context_;
  kj::Timer& timer_;
  std::map<std::uint64_t, Member> members_;
  kj::TaskSet tasks_;
};

}  // namespace embank
