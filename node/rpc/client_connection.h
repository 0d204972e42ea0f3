#pragma once

#include <capnp/rpc-twoparty.h>

#include "core/model/requests.h"
#include "net/message_stream.h"
#include "net/token_proof.h"
#include "node/rpc/open_questions.h"
#include "node/rpc/server_context.h"

namespace embank {

// One client's socket, as its service sees it: its rights, and the memory that it holds. It reads
// no further call while the calls in progress, or the replies that are not yet written, come to
// more than kBudget.
class ClientConnection final : private PooledMessageStream::Gate,
                               private kj::TaskSet::ErrorHandler {
 public:
  static constexpr std::uint64_t kBudget = std::uint64_t{64} << 20;
  // What any call counts as, so that the number of calls is bounded too.
  static constexpr std::uint64_t kLeastCharge = std::uint64_t{32} << 10;

  // With a `refusal`, that is the answer to every call.
  ClientConnection(kj::Own<kj::AsyncIoStream> socket, ServerContext& server_context,
                   bool speaks_tls, std::optional<Error> refusal = {});
  ~ClientConnection() noexcept(false) override;

  const MessageBuffers& buffers() const { return messages_.buffers(); }
  capnp::TwoPartyVatNetwork& network() { return network_; }
  ServerContext& server_context() const { return server_context_; }
  const std::string& who() const { return who_; }

  // A random number that names it in ServerContext::links.
  std::uint64_t id() const { return id_; }

  // What `prove` must answer. It is the same throughout the connection.
  const Challenge& challenge();

  // A wrong token or proof takes all rights away, for good.
  void log_in(std::string_view token);
  void prove(std::span<const unsigned char> proof, bool client_speaks_tls);
  // Then no token helps.
  bool is_refused() const { return refusal_.has_value(); }
  Rights rights() const { return rights_; }
  // Why it has no rights.
  Error refusal() const;

  // Counts against the budgets while it lives.
  using Charge = std::shared_ptr<const void>;
  enum class Use : std::uint8_t {
    read,      // A call in progress, or its reply.
    change,    // The same, but closing the connection would not free it.
    round,     // A push that waits for others, and so must leave them the node's budget.
    gathered,  // What the connection keeps between calls.
  };
  Charge charge(std::uint64_t bytes, Use use, bool is_relayed = false);

  // Throws `busy` unless there is room for that much more.
  void check_room(std::uint64_t bytes, bool is_relayed);

  // Throws `busy` while calls whose callers have gone fill the node's budget.
  void check_orphans(bool is_relayed);

  // Whether the node has chosen not to read from it for now.
  bool is_held_back() const { return awaits_budget_ || account_->is_overdrawn(); }
  // A number that grows with each byte that arrives.
  std::uint64_t bytes_received();

  std::size_t last_message_bytes() const { return last_message_bytes_; }
  // How long that message took to arrive, if it was large. The client's time ran meanwhile.
  Clock::duration last_message_delay() const { return last_message_delay_; }

  // A reply refers to large arrays in place, and is written some time after its handler returns.
  void keep_until_sent(std::shared_ptr<const void> arrays);
  bool has_unsent_replies() { return network_.getCurrentQueueCount() > 0; }

  struct Health {
    bool is_gone = false;
    std::uint64_t stalled_bytes = 0;  // What it has held for a while, and moved hardly any bytes.
    bool waits_for_room = false;      // Then that may not be its fault.
  };
  // Call it about twice a second.
  Health check_health();

  // When it last had a call, or moved a good part of one. Now, if it has a change in progress.
  std::optional<kj::TimePoint> last_active() const;

 private:
  // It outlives the link if a call does.
  struct Account {
    // One call, however large, leaves the socket being read, so that its end is seen at once.
    bool is_overdrawn() const { return in_calls > kBudget && calls > 1; }

    explicit Account(ServerContext& server_context)
        : own(server_context.budget),
          relayed(server_context.relay_budget),
          traffic(server_context.traffic) {}
    std::uint64_t held() const { return own.bytes() + relayed.bytes(); }
    void take(FlightBudget::Account& share, std::uint64_t bytes);
    void give_back(FlightBudget::Account& share, std::uint64_t bytes);

    FlightBudget::Account own;
    FlightBudget::Account relayed;
    Traffic& traffic;
    std::uint64_t in_calls = 0;
    std::uint64_t in_changes = 0;
    std::size_t calls = 0;
    std::size_t changes = 0;
    kj::Own<kj::PromiseFulfiller<void>> reader;
  };

  kj::Maybe<kj::Promise<void>> before_message() override;
  kj::Promise<std::size_t> room_for(std::size_t bytes, std::size_t received) override;
  void after_message(capnp::MessageReader& message, std::size_t bytes) override;
  void after_write(std::size_t bytes) override;
  void after_failure(const kj::Exception& failure) override;
  void taskFailed(kj::Exception&&) override {}

  void grant(Rights rights);
  [[noreturn]] void refuse_as_busy(const std::string& why);
  kj::Promise<void> when_within_budget();
  kj::Promise<void> when_budget_changes();
  bool is_clogged();
  void resize(std::uint64_t& share, std::uint64_t bytes);
  void count_backlog();

  kj::Own<kj::AsyncIoStream> socket_;
  ServerContext& server_context_;
  const std::string who_;
  const std::uint64_t id_;
  const bool speaks_tls_;
  std::optional<Challenge> challenge_;
  std::optional<Error> refusal_;
  Rights rights_;
  std::shared_ptr<Account> account_;
  std::uint64_t incoming_ = 0;  // Its share for the message that is being read.
  std::uint64_t backlog_ = 0;   // And for what the RPC system holds, with no charge for it.
  bool awaits_budget_ = false;
  bool was_waiting_ = false;
  OpenQuestions questions_;
  std::size_t last_message_bytes_ = 0;
  std::optional<Clock::time_point> message_began_;
  Clock::duration last_message_delay_{};
  std::uint64_t messages_without_rights_ = 0;
  std::uint64_t work_in_a_row_ = 0;
  std::optional<kj::TimePoint> last_call_;
  std::uint64_t moved_bytes_ = 0;
  std::uint32_t stalled_checks_ = 0;
  PooledMessageStream messages_;
  capnp::TwoPartyVatNetwork network_;
  kj::TaskSet keeping_;
};

// For a client that speaks no TLS to a node that has a certificate.
Error tls_required();

}  // namespace embank
