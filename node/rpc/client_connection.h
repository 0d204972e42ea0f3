#pragma once

#include <capnp/rpc-twoparty.h>

#include "net/channel.h"
#include "net/message_stream.h"
#include "node/dispatch/dispatcher.h"
#include "node/rpc/open_questions.h"
#include "node/rpc/wakeup.h"

namespace embank {

class ConnectionList;

// What all serving threads share.
struct ServerContext {
  Dispatcher& dispatcher;
  ConnectionList& connections;
  bool speaks_tls = false;
  std::string local_socket;  // Where clients on this host get shared memory. Empty if nowhere.
};

inline constexpr auto kBetweenHealthChecks = 500 * kj::MILLISECONDS;

// The node's end of one client's connection. It applies back pressure: it reads the next message
// only when the client's account allows it, and while few replies are waiting to be written.
class ClientConnection final : private PooledMessageStream::Gate,
                               private kj::TaskSet::ErrorHandler {
 public:
  struct Link {
    kj::Own<kj::AsyncIoStream> stream;
    std::function<LinkState()> state;  // Thread-safe, and valid while the stream lives.
    std::string address;
    std::optional<Error> refusal;  // If set, it is the answer to every call.
  };

  ClientConnection(Link link, ServerContext& context, kj::Timer& timer);
  ~ClientConnection() noexcept(false) override;

  const MessageBuffers& buffers() const { return messages_.buffers(); }
  capnp::TwoPartyVatNetwork& network() { return network_; }
  ServerContext& context() const { return context_; }
  const std::shared_ptr<Caller>& caller() const { return caller_; }
  // A random number, by which a client asks about this connection on another.
  std::uint64_t id() const { return id_; }

  // Whether the node has chosen not to read from it for now. Any thread may ask these two.
  bool is_held_back() const { return awaits_budget_ || awaits_own_calls_; }
  // A number that grows with each byte that arrives.
  std::uint64_t bytes_received() const { return link_.state().arrived; }

  std::size_t last_message_bytes() const { return last_message_bytes_; }
  // How long that message took to arrive, if it was large. The call's timeout ran meanwhile.
  Clock::duration last_message_delay() const { return last_message_delay_; }

  // A reply refers to large arrays in place, and is written some time after its handler returns.
  void keep_until_sent(std::shared_ptr<const void> arrays);
  bool has_unsent_replies() { return network_.getCurrentQueueCount() > 0; }

  struct Health {
    bool is_gone = false;
    std::uint64_t stalled_bytes = 0;  // What it has held for a while, with hardly any traffic.
    bool waits_for_room = false;      // If so, being stalled may not be its own fault.
  };
  // Call it every kBetweenHealthChecks.
  Health check_health();

 private:
  kj::Maybe<kj::Promise<void>> before_message() override;
  kj::Promise<std::size_t> room_for(std::size_t bytes, std::size_t received) override;
  void after_message(capnp::MessageReader& message, std::size_t bytes) override;
  void after_write(std::size_t bytes) override;
  void after_failure(const kj::Exception& failure) override;
  void taskFailed(kj::Exception&&) override {}

  kj::Promise<void> when_budget_changes();
  bool is_clogged();
  void count_backlog();

  Link link_;
  ServerContext& context_;
  kj::Timer& timer_;
  const std::uint64_t id_;
  const std::shared_ptr<Caller> caller_;
  std::atomic<bool> awaits_budget_ = false;
  std::atomic<bool> awaits_own_calls_ = false;
  bool was_waiting_ = false;
  OpenQuestions questions_;
  std::size_t last_message_bytes_ = 0;
  std::optional<Clock::time_point> message_began_;
  Clock::duration last_message_delay_{};
  std::uint64_t messages_without_rights_ = 0;
  std::uint64_t work_in_a_row_ = 0;
  std::uint64_t moved_bytes_ = 0;
  std::uint32_t stalled_checks_ = 0;
  PooledMessageStream messages_;
  capnp::TwoPartyVatNetwork network_;
  kj::TaskSet keeping_;
};

// For a client that speaks no TLS to a node that has a certificate.
inline Error tls_required() {
  return {ErrorKind::unauthorized, "the node speaks TLS: give the client a ca_file"};
}

}  // namespace embank
