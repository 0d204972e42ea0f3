#pragma once

#include <capnp/rpc-twoparty.h>
#include <kj/async-unix.h>
#include <kj/debug.h>

#include "client/transport.h"
#include "schemas/wire.h"

namespace embank {

// One socket with an event loop of its own, which the calling thread runs. A call then needs no
// hand-over to an I/O thread. For one thread at a time, inside a Turn.
class Connection {
 public:
  // Throws NoAnswer.
  Connection(const Address& address, const Deadline& deadline);
  ~Connection();

  // Whether the node has closed this connection while it was idle.
  bool was_closed() const;

  const std::string& node() const { return node_; }

  // Makes the connection's event loop this thread's, for one call.
  class Turn {
   public:
    Turn(Connection& connection, const Deadline& deadline)
        : connection_(connection), deadline_(deadline), scope_(connection.loop_) {}

    schema::Store::Client& store() const { return connection_.rpc_->store; }
    const PooledMessageStream& stream() const { return connection_.rpc_->messages; }

    // Throws NoAnswer at the deadline, and kj::Exception if the connection breaks.
    template <class T>
    T wait(kj::Promise<T> promise) {
      return promise.exclusiveJoin(watch_deadline().then([]() -> T { KJ_UNREACHABLE; }))
          .wait(scope_);
    }

    // What the deadline's watch caught: an exception loses its type on its way through KJ.
    void rethrow_interruption() const {
      if (interruption_) std::rethrow_exception(interruption_);
    }

   private:
    kj::Promise<void> watch_deadline();

    Connection& connection_;
    const Deadline& deadline_;
    kj::WaitScope scope_;
    std::exception_ptr interruption_;
  };

 private:
  struct Rpc {
    Rpc(kj::UnixEventPort& port, int socket);

    kj::Own<kj::AsyncIoStream> bytes;
    PooledMessageStream messages;
    capnp::TwoPartyVatNetwork network;
    capnp::RpcSystem<capnp::rpc::twoparty::VatId> system;
    schema::Store::Client store;
  };

  std::string node_;
  kj::AutoCloseFd socket_;
  kj::UnixEventPort port_;
  kj::EventLoop loop_{port_};
  kj::Own<Rpc> rpc_;
};

}  // namespace embank
