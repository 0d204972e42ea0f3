#pragma once

#include "core/model/access.h"
#include "net/token_proof.h"
#include "node/dispatch/flight_budget.h"
#include "node/dispatch/relay.h"

namespace embank {

class Dispatcher;

// One connected client, whatever its transport: its rights, and its account of the memory that it
// makes the node hold. Own it by a shared_ptr, since its charges keep it alive after the connection
// has closed. Use it on its connection's thread, apart from address() and last_active().
class Caller : public std::enable_shared_from_this<Caller> {
 public:
  // A server reads no further call from a client whose calls in progress hold more than this.
  static constexpr std::uint64_t kBudget = std::uint64_t{64} << 20;
  // Every call is charged at least this much, which bounds the number of calls too.
  static constexpr std::uint64_t kLeastCharge = std::uint64_t{32} << 10;

  // `address` names the client in the log. A `refusal` is the answer to all of its calls.
  Caller(Dispatcher& dispatcher, std::string address, std::optional<Error> refusal = {});

  const std::string& address() const { return address_; }
  // It lives until `disconnect`, which a server calls when the connection has closed.
  std::weak_ptr<const ClientLink> connection() const { return connection_; }
  void disconnect();
  void note_silence(std::chrono::milliseconds silence) {
    if (connection_) connection_->silence = silence;
  }

  Rights rights() const { return rights_; }
  // Set once the client has lost all rights for good, as it does by a wrong token or proof.
  const std::optional<Error>& refusal() const { return refusal_; }
  void refuse(const Error& reason);

  void log_in(std::string_view token);
  // Logs in by a proof that answers `challenge()`, which never changes.
  void prove(std::span<const unsigned char> proof, bool speaks_tls);
  const Challenge& challenge();

  // Counts against the budgets for as long as it lives.
  using Charge = std::shared_ptr<const void>;
  enum class Use : std::uint8_t {
    read,      // A call that is not a change, or its reply.
    change,    // A change. Closing the connection would not free it.
    round,     // A push that waits for other ranks, and so must leave them the node's budget.
    gathered,  // Data that the connection keeps between calls.
  };
  Charge charge(std::uint64_t bytes, Use use, bool is_relayed = false);
  // Throws Error (busy) unless there is room for that much more.
  void check_room(std::uint64_t bytes, bool is_relayed = false);

  // How large a buffer to read a message of `bytes` into, of which `received` have arrived. That
  // much is charged until `end_message`. Gives 0 if the server must wait for the node's budget.
  std::size_t reserve_for_message(std::size_t bytes, std::size_t received);
  void end_message() { resize(incoming_, 0); }
  // Charges for what the transport holds beyond the calls' charges, such as unsent replies.
  void set_backlog(std::uint64_t bytes) { resize(backlog_, bytes); }

  // Whether the server must stop reading until `on_within_budget`. One call, however large, never
  // stops it, so that the end of the connection is seen at once.
  bool is_over_budget() const { return in_calls_ > kBudget && calls_ > 1; }
  WaitList& on_within_budget() { return on_within_budget_; }
  // Whether the server must stop reading because the budget of the whole node is used up.
  bool must_wait_for_room();
  // After it was told to wait for the node's budget. See FlightBudget::Account::on_change.
  [[nodiscard]] std::shared_ptr<const void> on_room(std::function<void()> wake) {
    return own_.on_change(std::move(wake));
  }

  std::uint64_t held_bytes() const { return own_.bytes() + relayed_.bytes(); }
  std::uint64_t bytes_in_calls() const { return in_calls_; }
  // What closing the connection would free.
  std::uint64_t freeable_bytes() const { return held_bytes() - in_changes_; }
  bool has_reads() const { return calls_ > changes_; }

  // The time of its latest login, call or mark_active(). A change in progress keeps it active.
  std::optional<Clock::time_point> last_active() const {
    const Clock::time_point time = changes_ > 0 ? Clock::now() : last_active_.load();
    return time != Clock::time_point() ? std::optional(time) : std::nullopt;
  }
  void mark_active() { last_active_ = Clock::now(); }

  Relay::Order& relay_order() { return relay_order_; }

 private:
  void grant(Rights rights);
  void resize(std::uint64_t& held, std::uint64_t bytes);

  Dispatcher& dispatcher_;
  const std::string address_;
  std::shared_ptr<ClientLink> connection_ = std::make_shared<ClientLink>(address_);
  std::optional<Error> refusal_;
  Rights rights_;
  std::optional<Challenge> challenge_;
  FlightBudget::Account own_;
  FlightBudget::Account relayed_;
  std::uint64_t incoming_ = 0;
  std::uint64_t backlog_ = 0;
  std::uint64_t in_calls_ = 0;
  std::uint64_t in_changes_ = 0;
  std::size_t calls_ = 0;
  std::atomic<std::size_t> changes_ = 0;
  WaitList on_within_budget_;
  std::atomic<Clock::time_point> last_active_{};  // Zero for never.
  Relay::Order relay_order_;
};

}  // namespace embank
