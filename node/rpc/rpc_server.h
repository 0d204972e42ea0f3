#pragma once

#include <kj/async-io.h>

#include <map>

#include "node/rpc/rpc_service.h"

namespace embank {

class Tls;

// Serves the schema's Store over Cap'n Proto RPC, on the event loop of the calling thread. It
// closes connections that are idle when there are too many, or that hold memory and make no
// progress.
class RpcServer final : private kj::TaskSet::ErrorHandler {
 public:
  // `tls` may be null. The arguments must outlive the server.
  RpcServer(Dispatcher& dispatcher, kj::Timer& timer, const Tls* tls, std::size_t max_connections);

  // Never ends by itself. Drop the promise when the node begins to stop.
  kj::Promise<void> accept_from(kj::ConnectionReceiver& listener);

  PollingLoop& loop() { return context_.loop; }

 private:
  struct Accepted {
    kj::TimePoint arrived;
    bool is_surplus = false;  // Beyond max_connections: it is kept just to be told so.
    kj::Own<kj::PromiseFulfiller<void>> dropper;
    ClientConnection* connection = nullptr;  // Null during a handshake.
  };
  struct Stalled {
    std::uint64_t number = 0;
    ClientConnection::Health health;
  };

  void admit(kj::Own<kj::AsyncIoStream> socket);
  bool make_room();
  kj::Promise<void> secure(std::uint64_t number, kj::Own<kj::AsyncIoStream> socket,
                           std::optional<Error> refusal);
  kj::Promise<void> serve(std::uint64_t number, kj::Own<kj::AsyncIoStream> socket,
                          std::optional<Error> refusal);
  void drop(std::uint64_t number);
  void drop(std::uint64_t number, Traffic::Refusal reason, const std::string& because);
  kj::Promise<void> watch();
  void drop_some(std::vector<Stalled> stalled);
  void taskFailed(kj::Exception&& failure) override;

  Dispatcher& dispatcher_;
  ServerContext context_;
  const Tls* tls_;
  const std::size_t max_connections_;
  std::map<std::uint64_t, Accepted> accepted_;  // The oldest first.
  std::size_t surplus_ = 0;
  std::uint64_t arrivals_ = 0;
  kj::TaskSet tasks_;
};

}  // namespace embank
