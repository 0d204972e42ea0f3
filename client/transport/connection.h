#pragma once

#include <kj/debug.h>

#include "base/fork.h"
#include "client/transport/rpc_client.h"
#include "client/transport/transport.h"
#include "net/not_inherited.h"
#include "net/socket.h"
#include "schemas/wire.h"

namespace embank {

// One connection to a node. The calling thread moves its bytes, so a call needs no hand-over to an
// I/O thread. For one thread at a time.
class Connection {
 public:
  // Connects, goes over to shared memory if it may and the node offers that, and proves that it has
  // the token. The node has answered by then, and takes calls.
  // Throws NoAnswer, or Error if either end does not trust the other.
  static std::unique_ptr<Connection> open(const Endpoint& endpoint, const DialOptions& options,
                                          const Deadline& deadline);
  ~Connection();

  // Whether the node has closed this connection while it was idle.
  bool was_closed() const { return embank::was_closed(rpc_.channel().socket()); }

  const std::string& node() const { return node_; }

  // The number by which the node knows this connection.
  std::uint64_t id() const { return id_; }

  RpcClient& rpc() { return rpc_; }

  // Makes the node send a few bytes, and does not wait for them. Only while a call waits.
  void ping() { rpc_.ping(id_); }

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

  // The messages of one call.
  class Exchange {
   public:
    Exchange(Connection& connection, const Deadline& deadline, Watcher watcher = {})
        : connection_(connection), deadline_(deadline), watcher_(std::move(watcher)) {}

    schema::Store::Client& store() const { return connection_.rpc_.store(); }
    const MessageBuffers& buffers() const { return connection_.rpc_.buffers(); }

    // Begins a call, whose answer is then awaited by this exchange or a later one.
    template <class Params, class Results>
    void post(capnp::Request<Params, Results>& call) {
      connection_.rpc_.send(call);
    }

    // Writes as much of that call as goes without waiting.
    void start_sending() { connection_.rpc_.advance(); }

    // Throws NoAnswer at the deadline, and kj::Exception if the connection breaks.
    template <class Results>
    capnp::Response<Results> answer() {
      wait();
      return connection_.rpc_.take_answer<Results>();
    }

    template <class Params, class Results>
    capnp::Response<Results> send(capnp::Request<Params, Results>& call) {
      post(call);
      return answer<Results>();
    }

    // Keeps an array that a message refers to alive for as long as the message may be written.
    void keep(std::shared_ptr<const void> array) { connection_.lent_.push_back(std::move(array)); }

    // Sleeps, or returns false at once if that would leave no time for another message.
    bool pause(Clock::duration length);

    // True after post(), and after a wait that threw. The connection can then take no other call.
    bool has_unanswered() const { return connection_.rpc_.has_call(); }

   private:
    void wait();

    ForkGuard fork_guard_;
    Connection& connection_;
    const Deadline& deadline_;
    Watcher watcher_;
    Clock::time_point next_check_ = Clock::now() + deadline_.slice();
  };

 private:
  struct Greeting {
    std::vector<unsigned char> challenge;
    std::string local_socket;
  };

  Connection(std::string node, kj::Own<Channel> channel)
      : node_(std::move(node)), rpc_(kj::mv(channel)) {}
  template <class Step>
  auto while_opening(Step step);
  Greeting greet(const std::string& own_address, const Deadline& deadline);
  void prove(const Greeting& greeting, const DialOptions& options, const Deadline& deadline);
  std::unique_ptr<Connection> over_shared_memory(Greeting& greeting, const Deadline& deadline);

  std::vector<std::shared_ptr<const void>> lent_;
  std::string node_;
  std::uint64_t id_ = 0;
  Poller poller_;
  RpcClient rpc_;
  NotInherited not_inherited_{rpc_.channel().socket()};
};

// A node that is busy has not begun the call, so that becomes a NoAnswer, which is tried again.
[[noreturn]] void throw_refusal(const Error& refusal);

}  // namespace embank
