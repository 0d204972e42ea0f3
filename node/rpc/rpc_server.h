#pragma once

#include <kj/async-io.h>

#include <list>

#include "node/rpc/serving_thread.h"

namespace embank {

// Serves the schema's Store over Cap'n Proto RPC. The event loop of the calling thread accepts
// connections, by TCP and for shared memory, and gives each to the serving thread that has fewest.
class RpcServer final : private kj::TaskSet::ErrorHandler {
 public:
  // `tls` may be null. The arguments must outlive the server. Throws Error.
  RpcServer(Dispatcher& dispatcher, kj::AsyncIoContext& io, const Tls* tls,
            std::size_t max_connections);

  // Never ends by itself. Drop the promise when the node begins to stop.
  kj::Promise<void> accept_from(kj::ConnectionReceiver& listener);

 private:
  kj::Promise<void> accept(kj::ConnectionReceiver& listener, bool shares_memory);
  void admit(kj::AutoCloseFd socket, bool shares_memory);
  kj::Promise<void> watch();
  void taskFailed(kj::Exception&& failure) override;

  kj::Timer& timer_;
  ConnectionList connections_;
  ServerContext context_;
  kj::Own<kj::ConnectionReceiver> local_listener_;  // Null if the system gives none.
  std::list<ServingThread> threads_;
  kj::TaskSet tasks_;
};

}  // namespace embank
