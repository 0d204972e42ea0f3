#include "node/dispatch/caller.h"

#include "node/dispatch/dispatcher.h"

namespace embank {

Caller::Caller(Dispatcher& dispatcher, std::string address, std::optional<Error> refusal)
    : dispatcher_(dispatcher),
      address_(std::move(address)),
      refusal_(std::move(refusal)),
      rights_(refusal_ ? Rights::none : dispatcher.tokens().rights_of("")),
      own_(dispatcher.budget(false)),
      relayed_(dispatcher.budget(true)) {}

void Caller::disconnect() {
  connection_ = nullptr;
  if (Relay* const relay = dispatcher_.relay()) relay->forget(relay_order_);
}

void Caller::refuse(const Error& reason) {
  rights_ = Rights::none;
  if (!refusal_) refusal_ = reason;
}

void Caller::log_in(std::string_view token) {
  grant(dispatcher_.tokens().rights_of(token));
}

void Caller::prove(std::span<const unsigned char> proof, bool speaks_tls) {
  const Tokens& tokens = dispatcher_.tokens();
  const auto proves = [&](const std::string& token) {
    return is_same_proof(proof, make_proof(token, client_role(speaks_tls), challenge()));
  };
  if (tokens.write.empty() || proves(tokens.write)) return grant(Rights::write);
  if (proof.empty()) return;  // The client has no token, which is not a wrong one.
  grant(!tokens.read.empty() && proves(tokens.read) ? Rights::read : Rights::none);
}

const Challenge& Caller::challenge() {
  if (!challenge_) challenge_ = draw_challenge();
  return *challenge_;
}

void Caller::grant(Rights rights) {
  if (rights == Rights::none)
    refuse({ErrorKind::unauthorized, "the node does not know this token"});
  if (refusal_) return;
  rights_ = rights;
  mark_active();
}

Caller::Charge Caller::charge(std::uint64_t bytes, Use use, bool is_relayed) {
  const bool is_call = use != Use::gathered;
  const bool is_change = use == Use::change || use == Use::round;
  const std::uint64_t in_call = is_call ? std::max(bytes, kLeastCharge) : 0;
  const std::uint64_t held = use == Use::round ? 0 : std::max(bytes, in_call);
  FlightBudget::Account& account = is_relayed ? relayed_ : own_;
  mark_active();
  account.take(held);
  in_calls_ += in_call;
  calls_ += is_call;
  in_changes_ += is_change ? held : 0;
  changes_ += is_change;
  return {this, [=, this, alive = shared_from_this(), &account](const void*) {
            account.give_back(held);
            in_calls_ -= in_call;
            calls_ -= is_call;
            in_changes_ -= is_change ? held : 0;
            changes_ -= is_change;
            if (!is_over_budget()) on_within_budget_.wake_all();
          }};
}

void Caller::check_room(std::uint64_t bytes, bool is_relayed) {
  FlightBudget::Account& account = is_relayed ? relayed_ : own_;
  // The message that brought the call has been let in already.
  if (held_bytes() - incoming_ + bytes <= FlightBudget::kAllowance || account.may_grow()) return;
  const FlightBudget& budget = dispatcher_.budget(is_relayed);
  throw dispatcher_.busy(*this,
                         concat("calls in progress hold ", format_bytes(budget.used()),
                                ", and max_bytes_in_flight is ", format_bytes(budget.limit())));
}

// A message's header is only a claim. Unless memory is plentiful, the buffer grows as bytes arrive.
std::size_t Caller::reserve_for_message(std::size_t bytes, std::size_t received) {
  EMBANK_ASSERT(rights_ != Rights::none);
  constexpr std::size_t kFirstRoom = std::size_t{64} << 10;
  const FlightBudget& budget = dispatcher_.budget(false);
  const bool is_plentiful = budget.used() + bytes <= budget.limit() / 8;
  const std::size_t room =
      is_plentiful ? bytes : std::min(bytes, std::max(kFirstRoom, 4 * received));
  if (own_.bytes() - incoming_ + room > FlightBudget::kAllowance && !own_.may_grow()) return 0;
  resize(incoming_, room);
  return room;
}

bool Caller::must_wait_for_room() {
  return own_.bytes() > FlightBudget::kAllowance && (calls_ > 1 || backlog_ > 0) &&
         !own_.may_grow();
}

void Caller::resize(std::uint64_t& held, std::uint64_t bytes) {
  if (bytes > held) own_.take(bytes - held);
  if (bytes < held) own_.give_back(held - bytes);
  held = bytes;
}

}  // namespace embank
