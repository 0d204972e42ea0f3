#pragma once

#include <future>
#include <thread>

#include "net/polling_port.h"
#include "node/rpc/connection_group.h"

namespace embank {

class Tls;

// A thread with an event loop, which does all for its connections: their sockets, TLS and calls.
class ServingThread {
 public:
  // `tls` may be null. The arguments must outlive it. Throws Error.
  ServingThread(ServerContext& context, const Tls* tls);
  // Closes its connections.
  ~ServingThread();

  // Hands it a socket that was just accepted. Call it from another event loop.
  kj::Promise<void> take(ConnectionList::Admitted admitted, kj::AutoCloseFd socket);

  // How many connections it has.
  std::size_t load() const { return load_; }

 private:
  void run(std::promise<void>& started);
  kj::Promise<ClientConnection::Link> open(kj::AutoCloseFd socket, const std::string& address,
                                           bool shares_memory);
  kj::Promise<ClientConnection::Link> secure(kj::AutoCloseFd socket, const std::string& address);
  ClientConnection::Link link_over(kj::Own<Channel> channel, const std::string& address);

  ServerContext& context_;
  const Tls* tls_;
  std::atomic<std::size_t> load_ = 0;
  const kj::Executor* executor_ = nullptr;
  std::function<void()> stop_;
  // These two lie on the thread's stack.
  PollingPort* port_ = nullptr;
  ConnectionGroup* group_ = nullptr;
  std::jthread thread_;
};

}  // namespace embank
