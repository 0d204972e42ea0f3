#pragma once

#include <capnp/rpc-twoparty.h>
#include <kj/async-unix.h>
#include <kj/debug.h>

#include "base/fork.h"
#include "base/poller.h"
#include "client/transport/transport.h"
#include "net/message_stream.h"
#include "net/not_inherited.h"
#include "net/socket.h"
#include "net/tls.h"
#include "schemas/wire.h"

namespace embank {

// One socket with an event loop of its own, which the calling thread runs. A call then needs no
// hand-over to an I/O thread. For one thread at a time, inside an Exchange.
class Connection {
 public:
  // Connects, and proves that it has the token. The node has answered by then, and takes calls.
  // Throws NoAnswer, or Error if either end does not trust the other.
  static std::unique_ptr<Connection> open(const Endpoint& endpoint, const Credentials& credentials,
                                          const Deadline& deadline);
  ~Connection();

  // Whether the node has closed this connection while it was idle.
  bool was_closed() const;

  const std::string& node() const { return node_; }

  // The number by which the node knows this connection.
  std::uint64_t id() const { return id_; }

  // A number that changes when any byte has been received, or many have been sent.
  std::uint64_t progress() const { return bytes_.received + (bytes_.sent >> 16); }

  // Makes the node send a few bytes, and does not wait for them. Only within an Exchange.
  void ping();

  // How another connection looks from the node's end. Not within an Exchange. Throws NoAnswer.
  struct View {
    bool is_open = false;
    bool is_held_back = false;  // The node has chosen not to read from it for now.
    std::uint64_t bytes_received = 0;
  };
  View ask_about(std::uint64_t id, const Deadline& deadline);

  NoAnswer lost(const kj::Exception& failure, bool maybe_delivered) const;

  // Looks at the connection after each slice of an Exchange's waits. What it throws ends the wait.
  using Watcher = std::function<void(Connection&, const Deadline&)>;

  // The messages of one call. While it lives, this thread runs the connection's event loop.
  class Exchange {
   public:
    Exchange(Connection& connection, const Deadline& deadline, Watcher watcher = {})
        : connection_(connection),
          deadline_(deadline),
          watcher_(std::move(watcher)),
          wait_scope_(std::in_place, connection.loop_) {}

    schema::Store::Client& store() const { return connection_.rpc_->store; }
    const MessageBuffers& buffers() const { return connection_.rpc_->messages.buffers(); }

    // Throws NoAnswer at the deadline, and kj::Exception if the connection breaks.
    template <class T>
    T wait(kj::Promise<T> promise) {
      std::optional<T> result;
      wait_for(promise.then([&](T&& value) { result.emplace(kj::mv(value)); }));
      connection_.lent_.clear();
      return kj::mv(result.value());
    }

    template <class Params, class Results>
    capnp::Response<Results> send(capnp::Request<Params, Results>& call) {
      return wait<capnp::Response<Results>>(call.send());
    }

    // Keeps an array that a message refers to alive for as long as the message may be written.
    void keep(std::shared_ptr<const void> array) { connection_.lent_.push_back(std::move(array)); }

    // Sleeps, or returns false at once if that would leave no time for another message.
    bool pause(Clock::duration length);

    // True after a wait that threw. The connection must then not be used again.
    bool left_unanswered() const { return waiting_; }

   private:
    void wait_for(kj::Promise<void> answer);
    void end_slice();
    void check_deadline();

    OpenSslGuard fork_guard_;
    Connection& connection_;
    const Deadline& deadline_;
    Watcher watcher_;
    std::optional<kj::WaitScope> wait_scope_;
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
    kj::Promise<void> ping = nullptr;
  };

  // The process may fork while the loop sleeps.
  struct EventPort final : kj::UnixEventPort {
    bool wait() override {
      const ForkGuard::Lift lift;
      return UnixEventPort::wait();
    }
  };

  Connection(std::string node, kj::AutoCloseFd socket)
      : node_(std::move(node)), socket_(kj::mv(socket)) {}
  void shake_hands(const std::string& host, const Credentials& credentials,
                   const Deadline& deadline);

  std::vector<std::shared_ptr<const void>> lent_;
  std::string node_;
  std::uint64_t id_ = 0;
  ByteCounts bytes_;
  Poller poller_;
  kj::AutoCloseFd socket_;
  NotInherited not_inherited_{socket_.get()};
  EventPort port_;
  kj::EventLoop loop_{port_};
  kj::Own<Rpc> rpc_;
};

// A node that is busy has not begun the call, so that becomes a NoAnswer, which is tried again.
[[noreturn]] void throw_refusal(const Error& refusal);

}  // namespace embank
