#include "node/rpc/call_scope.h"

#include "base/text.h"

namespace embank {

void CallScope::admit_change(ClientConnection& link, const Change& change, bool has_rounds) {
  const bool joins_round =
      has_rounds && change.kind() == ChangeKind::push && change.portion != Portion::part;
  link.check_orphans(is_relayed_);
  // Its message has waited for room, but not in the relay's budget.
  if (is_relayed_ && !joins_round) link.check_room(bytes_, true);
  charge_ = link.charge(bytes_,
                        joins_round ? ClientConnection::Use::round : ClientConnection::Use::change,
                        is_relayed_);
  if (const auto* create = change.as<CreateTable>())
    deed_ = "created table " + quote(create->spec.name);
  if (const auto* drop = change.as<DropTable>()) deed_ = "dropped table " + quote(drop->name);
}

void CallScope::orphan(std::shared_ptr<const std::atomic<bool>> is_done) {
  FlightBudget& budget = is_relayed_ ? server_context_.relay_budget : server_context_.budget;
  budget.add_orphan(std::move(is_done),
                    std::max({bytes_, message_bytes_, ClientConnection::kLeastCharge}));
}

void CallScope::count(const std::optional<Error>& error) {
  if (is_relayed_) return;  // It is counted where its parts arrive.
  Traffic::Calls& calls = server_context_.traffic.calls[count_.method];
  calls.seconds.record(std::chrono::duration<double>(Clock::now() - start_).count());
  error ? calls.errors.add() : calls.ids.add(count_.ids);
}

void CallScope::end(ClientConnection& link, const std::optional<Error>& error) {
  count(error);
  const bool may_pile_up = bytes_ > FlightBudget::kAllowance || link.has_unsent_replies();
  if (may_pile_up && !error) link.keep_until_sent(std::move(charge_));
}

void CallScope::end(ClientConnection& link, const std::optional<Error>& error,
                    const ChangeReply& reply) {
  count(error);
  if (is_relayed_) return;
  Traffic& traffic = server_context_.traffic;
  if (error && error->kind() == ErrorKind::stale_push) traffic.refusals[Traffic::stale].add();
  if (error) return;
  if (reply.staleness) traffic.staleness.record(static_cast<double>(*reply.staleness));
  if (reply.applied && !deed_.empty())
    server_context_.inform(concat(link.who(), " ", deed_, " at version ", reply.version));
}

}  // namespace embank
