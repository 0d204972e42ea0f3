#pragma once

#include <capnp/rpc-twoparty.h>
#include <kj/async-unix.h>
#include <kj/debug.h>

#include "client/transport.h"
#include "core/poller.h"
#include "schemas/wire.h"

namespace embank {

// One socket with an event loop of its own, which the calling thread runs. A call then needs no
// hand-over to an I/O thread. For one thread at a time, inside a Turn.
class Connection {
 public:
  // Connects and logs in. Throws NoAnswer, or Error if either end does not trust the other.
  static std::unique_ptr<Connection> open(const Address& address, const Credentials& credentials,
                                          const Deadline& deadline);
  ~Connection();

  // Whether the node has closed this connection while it was idle.
  bool was_closed() const;

  const std::string& node() const { return node_; }

  bool has_served = false;  // It has had a login or a call.

  // Makes the connection's event loop this thread's, for one call.
  class Turn {
   public:
    Turn(Connection& connection, const Deadline& deadline)
        : connection_(connection), deadline_(deadline), scope_(std::in_place, connection.loop_) {}

    schema::Store::Client& store() const { return connection_.rpc_->store; }
    const PooledMessageStream& stream() const { return connection_.rpc_->messages; }

    // Throws NoAnswer at the deadline, and kj::Exception if the connection breaks.
    template <class T>
    T wait(kj::Promise<T> promise) {
      std::optional<T> result;
      wait_for(promise.then([&](T&& value) { result.emplace(kj::mv(value)); }));
      connection_.lent_.clear();
      return kj::mv(result.value());
    }

    // For an array that a message refers to. It stays for as long as the message may be written.
    void keep(std::shared_ptr<const void> array) { connection_.lent_.push_back(std::move(array)); }

    // False, and at once, if the deadline is too near for anything to follow.
    bool pause(Clock::duration length);

    // True after a wait that threw. The connection must then not be used again.
    bool left_unanswered() const { return waiting_; }

   private:
    void wait_for(kj::Promise<void> answer);
    void check_deadline();

    Connection& connection_;
    const Deadline& deadline_;
    std::optional<kj::WaitScope> scope_;
    Clock::time_point next_check_ = Clock::now() + deadline_.slice();
    bool waiting_ = false;
  };

 private:
  struct Rpc {
    explicit Rpc(kj::Own<kj::AsyncIoStream> stream);

    kj::Own<kj::AsyncIoStream> bytes;
    PooledMessageStream messages;
    capnp::TwoPartyVatNetwork network;
    capnp::RpcSystem<capnp::rpc::twoparty::VatId> system;
    schema::Store::Client store;
  };

  Connection(const Address& address, const Deadline& deadline);
  void shake_hands(const std::string& host, const Credentials& credentials,
                   const Deadline& deadline);

  std::vector<std::shared_ptr<const void>> lent_;
  std::string node_;
  Poller poller_;
  kj::AutoCloseFd socket_;
  kj::UnixEventPort port_;
  kj::EventLoop loop_{port_};
  kj::Own<Rpc> rpc_;
};

// A node that is busy has not begun the call, so that becomes a NoAnswer, which is tried again.
[[noreturn]] void throw_refusal(const Error& refusal);

}  // namespace embank
