#pragma once

#include "base/rare_warning.h"
#include "node/dispatch/backend.h"
#include "node/dispatch/call_costs.h"
#include "node/dispatch/caller.h"
#include "node/dispatch/round_budget.h"

namespace embank {

// What a dispatcher hands calls to. These must outlive it.
struct NodeParts {
  Backend& backend;
  const StoreSettings& settings;
  Relay* relay = nullptr;  // Only in a cluster.
};

// What a server knows of a call besides its request.
struct Arrival {
  Clock::time_point time = Clock::now();
  std::uint64_t message_bytes = 0;   // Of all the messages that brought it.
  std::shared_ptr<SplitRead> split;  // Set for a piece of a split read.
  std::optional<Error> malformed;    // Why the request could not be decoded.
  bool is_from_relay = false;        // Another node sent it for one of its clients.
};

// The dispatcher's record of one call, which is charged and counts as in progress while this lives.
class CallScope {
 public:
  CallScope(Traffic& traffic, std::shared_ptr<Caller> caller, AnyCall call, Arrival arrival);
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope() { traffic_.calls_in_progress.subtract(); }

  // Whether the dispatcher turned the call away, so that the store never saw it.
  bool was_refused() const { return refusal_.has_value(); }

 private:
  friend class Dispatcher;

  Traffic& traffic_;
  const std::shared_ptr<Caller> caller_;
  const Arrival arrival_;
  AnyCall call_;
  std::optional<AnyCall> original_;  // What a read-only caller asked, if `call_` stands in for it.
  CallPtr<Read> version_wait_;       // An empty read that runs first, to wait for min_version.
  std::optional<Error> refusal_;
  CallCount count_;
  bool is_relayed_ = false;
  bool has_failed_ = false;
  std::uint64_t bytes_ = 0;
  Caller::Charge charge_;
  Caller::Charge round_charge_;
  std::string log_line_;  // Logged if the change is applied.
};

// Stands between a node's servers and its store, and knows no transport. It checks each call's
// rights, admits it if there is memory for it, counts it, and hands it to the backend or the relay.
// A server takes each call through `accept`, `submit`, `conclude` and `end`.
//
// Many threads may use it, each with its own callers. It must outlive those and their calls.
class Dispatcher {
 public:
  using Log = std::function<void(const std::string&)>;

  Dispatcher(NodeParts node, const Tokens& tokens, std::uint64_t max_bytes_in_flight,
             Traffic& traffic, Log warn, Log inform);

  // The refusal for a caller that lacks the rights for `what`, counted and logged. `accept` checks
  // this too, but a server asks before it decodes, so that a stranger's message costs nothing.
  std::optional<Error> authorize(const Caller& caller, Rights needed, std::string_view what);

  std::shared_ptr<CallScope> accept(std::shared_ptr<Caller> caller, AnyCall call, Arrival arrival);
  // Runs or refuses the call. `on_done` runs once, on any thread, and possibly before this returns.
  // If this gives false, the call only waits for a version: submit it again after `on_done`.
  bool submit(CallScope& scope, std::function<void()> on_done);
  // The caller left before `on_done`. The call's memory stays counted until `is_done` is true.
  void abandon(CallScope& scope, std::shared_ptr<const std::atomic<bool>> is_done);
  // After the last `on_done`: the call's error, or nothing if its reply is good.
  std::optional<Error> conclude(CallScope& scope);
  // Counts the call, whose reply is now queued. Keep the result, if any, until that has been sent.
  Caller::Charge end(CallScope& scope, bool has_unsent_replies);

  // From now on, the client library is told to send a call again if the store did not take it.
  void begin_stopping() { is_stopping_ = true; }

  // Counts a refused call or a closed connection, and logs the text unless that happens often.
  void note(Traffic::Refusal reason, std::string text);
  // Notes that the caller must try again, and gives the error that tells it so.
  Error busy(const Caller& caller, const std::string& why);

  const StoreSettings& settings() const { return node_.settings; }
  const Tokens& tokens() const { return tokens_; }
  const Log& warn() const { return warn_; }
  Traffic& traffic() { return traffic_; }
  Relay* relay() const { return node_.relay; }
  // Relayed calls have a budget of their own. Each comes back to this node in parts, which must not
  // wait for the room that the call itself holds.
  FlightBudget& budget(bool is_relayed) { return is_relayed ? relay_budget_ : budget_; }

 private:
  void stand_in_for_reader(CallScope& scope) const;
  std::optional<Error> answer_reader(CallScope& scope, std::optional<Error> error);
  void admit(CallScope& scope, const ReplySizes& sizes);
  void admit_change(CallScope& scope, const Change& change);
  void admit_to_named_round(CallScope& scope, const Change& change, const Round& round);
  void record_change(const CallScope& scope, const Call<Change>& call);

  const NodeParts node_;
  const Tokens& tokens_;
  Traffic& traffic_;
  const Log warn_;
  const Log inform_;
  FlightBudget budget_;
  FlightBudget relay_budget_;
  RoundBudget round_budget_;
  std::mutex warnings_mutex_;
  std::array<RareWarning, Traffic::kRefusalNames.size()> warnings_;
  std::atomic<Version> version_ = 0;  // Of the latest reply.
  std::atomic<bool> is_stopping_ = false;
};

}  // namespace embank
