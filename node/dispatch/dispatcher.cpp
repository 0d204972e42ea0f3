#include "node/dispatch/dispatcher.h"

#include <set>

#include "core/specs/spec_changes.h"
#include "core/specs/spec_json.h"

namespace embank {
namespace {

// A call of the dispatcher's own, with the context of a client's.
template <class Request>
CallPtr<Request> call_like(const CallState& model, Request request) {
  auto call = std::make_shared<Call<Request>>();
  call->seen = model.seen;
  call->node_rank = model.node_rank;
  call->deadline = model.deadline;
  call->request = std::move(request);
  return call;
}

// Reading a checkpoint's files needs all rights if it keeps that checkpoint from being pruned.
Rights rights_for(const AnyCall& call, const Backend& backend) {
  const auto* const change = request_of<Change>(call);
  const auto* const create = change != nullptr ? change->as<CreateTable>() : nullptr;
  const bool writes =
      change != nullptr ? create == nullptr || create->is_draft
                        : request_of<Resolve>(call) || request_of<JobRequest>(call) ||
                              (request_of<ReadCheckpoint>(call) && backend.reads_pin_checkpoints());
  return writes ? Rights::write : Rights::read;
}

// Whether the client does its own routing, as the client library does.
bool is_routed(const AnyCall& call) {
  const auto* const hello = request_of<Hello>(call);
  return (hello != nullptr && hello->layout_only) || state_of(call).node_rank.nodes != 0;
}

// A table that is named many times would give a small request a huge reply.
void check_repeats(const Describe& request) {
  constexpr std::size_t kMostNames = 1 << 16;
  constexpr std::size_t kMostRepeats = 64;
  const std::vector<std::string>& names = request.tables;
  if (names.size() > kMostNames)
    throw invalid_argument("describe takes at most ", kMostNames, " names");
  if (request.usage &&
      names.size() > std::set<std::string_view>(names.begin(), names.end()).size() + kMostRepeats) {
    throw invalid_argument("describe with usage takes each name once");
  }
}

// What the log says of a change that was applied. It is empty for one that leaves the tables alone.
std::string log_line_of(const Change& change) {
  if (const auto* const create = change.as<CreateTable>())
    return (create->is_draft ? "began a draft of table " : "created table ") +
           quote(create->spec.name);
  if (const auto* const drop = change.as<DropTable>())
    return (drop->draft != 0 ? "dropped a draft of table " : "dropped table ") + quote(drop->name);
  if (const auto* const alter = change.as<AlterTable>())
    return concat("altered table ", quote(alter->name), " with ", printable(alter->options));
  if (const auto* const rename = change.as<RenameTable>())
    return concat("renamed table ", quote(rename->name), " to ", quote(rename->new_name));
  const auto* const publish = change.as<PublishDrafts>();
  if (publish == nullptr || publish->drafts.empty()) return {};
  const std::size_t more = publish->drafts.size() - 1;
  return concat("published a draft of table ", quote(publish->drafts[0].draft.name),
                more > 0 ? concat(" and ", more, " more") : "");
}

void check_rows_sendable(const Read& read, const ReadReply& reply) {
  for (std::size_t i = 0; i < read.parts.size(); ++i) {
    check_sendable(read.parts[i].table.name, "row", read.parts[i].ids, reply.parts.at(i).rows.rows,
                   read.sent_as);
  }
}

}  // namespace

CallScope::CallScope(Traffic& traffic, std::shared_ptr<Caller> caller, AnyCall call,
                     Arrival arrival)
    : traffic_(traffic),
      caller_(std::move(caller)),
      arrival_(std::move(arrival)),
      call_(std::move(call)),
      refusal_(arrival_.malformed) {
  traffic_.calls_in_progress.add();
}

Dispatcher::Dispatcher(NodeParts node, const Tokens& tokens, std::uint64_t max_bytes_in_flight,
                       Traffic& traffic, Log warn, Log inform)
    : node_(node),
      tokens_(tokens),
      traffic_(traffic),
      warn_(std::move(warn)),
      inform_(std::move(inform)),
      budget_(max_bytes_in_flight, traffic.bytes_in_flight),
      relay_budget_(max_bytes_in_flight, traffic.bytes_in_flight),
      round_budget_(max_bytes_in_flight, node.settings.training.grads_to_wait) {}

std::optional<Error> Dispatcher::authorize(const Caller& caller, Rights needed,
                                           std::string_view what) {
  if (caller.rights() >= needed) return std::nullopt;
  Error refusal = caller.refusal().value_or(Error(
      ErrorKind::unauthorized, caller.rights() == Rights::none
                                   ? "the node needs a token, and none was given"
                                   : concat("the token is read-only, and does not allow ", what)));
  if (refusal.kind() == ErrorKind::unauthorized) {
    note(Traffic::unauthorized, concat("refused ", caller.address(), ": ", refusal.what()));
  }
  return refusal;
}

std::shared_ptr<CallScope> Dispatcher::accept(std::shared_ptr<Caller> caller, AnyCall call,
                                              Arrival arrival) {
  auto scope =
      std::make_shared<CallScope>(traffic_, std::move(caller), std::move(call), std::move(arrival));
  std::optional<Error>& refusal = scope->refusal_;
  if (!refusal)
    refusal = authorize(*scope->caller_, rights_for(scope->call_, node_.backend), "that");
  if (const auto* const describe = request_of<Describe>(scope->call_); describe && !refusal) {
    refusal = failure_of([&] { check_repeats(*describe); });
  }
  if (scope->caller_->rights() == Rights::read) stand_in_for_reader(*scope);
  scope->is_relayed_ = node_.relay != nullptr && !is_routed(scope->call_);
  scope->count_ = count_of(scope->call_);
  if (!scope->arrival_.is_from_relay)
    state_of(scope->call_).connection = scope->caller_->connection();
  return scope;
}

// Two calls that change the store are answered from a description if the caller may only read.
// create_table finds a table that exists, so that a model's layers can be built. hello gives no
// real client id, which would push another client out of the lead's records.
void Dispatcher::stand_in_for_reader(CallScope& scope) const {
  const auto* const hello = request_of<Hello>(scope.call_);
  auto* const change = request_of<Change>(scope.call_);
  const bool takes_id =
      hello != nullptr && (node_.settings.cluster.is_single() || !hello->layout_only);
  if (!takes_id && change == nullptr) return;
  Describe describe;
  if (change != nullptr && !scope.refusal_) {
    TableSpec& spec = std::get<CreateTable>(change->operation).spec;
    scope.refusal_ = failure_of([&] { spec = normalized(spec); });
    describe.tables = {spec.name};
  }
  scope.original_ =
      std::exchange(scope.call_, call_like(state_of(scope.call_), std::move(describe)));
}

std::optional<Error> Dispatcher::answer_reader(CallScope& scope, std::optional<Error> error) {
  const Description& found = std::get<CallPtr<Describe>>(scope.call_)->reply;
  if (const auto* const hello = std::get_if<CallPtr<Hello>>(&*scope.original_)) {
    (*hello)->reply = {found.stamp, 1, found.settings};
    return error;
  }
  Call<Change>& create = *std::get<CallPtr<Change>>(*scope.original_);
  const CreateTable& wanted = std::get<CreateTable>(create.request.operation);
  if (error && error->kind() == ErrorKind::not_found) {
    return authorize(*scope.caller_, Rights::write, "creating table " + quote(wanted.spec.name))
        .value_or(*error);
  }
  create.reply = {found.stamp, found.stamp.version};
  if (error) return error;
  create.reply.table = std::make_shared<TableInfo>(found.tables.at(0));
  return failure_of([&] { check_same_table(create.reply.table->spec, wanted); });
}

bool Dispatcher::submit(CallScope& scope, std::function<void()> on_done) {
  // A read that waits for a version takes no room for its reply yet, or it could keep out the very
  // change that it waits for.
  static const ReplySizes kNoReply;
  const bool has_waited = std::exchange(scope.version_wait_, nullptr) != nullptr;
  const bool waits = !has_waited && !scope.is_relayed_ && min_version_of(scope.call_) > version_;
  if (!scope.refusal_) {
    scope.refusal_ =
        failure_of([&] { admit(scope, waits ? kNoReply : node_.backend.reply_sizes()); });
  }
  if (scope.refusal_) {
    on_done();
    return true;
  }
  CallState& state = state_of(scope.call_);
  if (waits) {
    // Its error is ignored: the real read meets the same one.
    scope.version_wait_ = call_like(state, Read{.min_version = min_version_of(scope.call_)});
    scope.version_wait_->on_done = std::move(on_done);
    node_.backend.submit(scope.version_wait_);
    return false;
  }
  state.on_done = std::move(on_done);
  const auto* const read = std::get_if<CallPtr<Read>>(&scope.call_);
  if (scope.is_relayed_) {
    node_.relay->submit(scope.call_, scope.caller_->relay_order());
  } else if (read != nullptr && scope.arrival_.split) {
    node_.backend.submit_piece(*read, scope.arrival_.split);
  } else {
    node_.backend.submit(scope.call_);
  }
  return true;
}

// Charges for the request and its likely reply, in place of any earlier charge. Throws `busy`.
void Dispatcher::admit(CallScope& scope, const ReplySizes& sizes) {
  scope.charge_ = nullptr;
  scope.bytes_ = likely_bytes(scope.call_, scope.arrival_.message_bytes, sizes,
                              node_.settings.training.grads_to_wait, scope.is_relayed_);
  if (const auto* change = request_of<Change>(scope.call_)) return admit_change(scope, *change);
  // A checkpoint's `extra` is here already, and refusing the job would lose it.
  if (!request_of<JobRequest>(scope.call_))
    scope.caller_->check_room(scope.bytes_, scope.is_relayed_);
  scope.charge_ = scope.caller_->charge(scope.bytes_, Caller::Use::read, scope.is_relayed_);
}

void Dispatcher::admit_change(CallScope& scope, const Change& change) {
  Caller& caller = *scope.caller_;
  const bool joins_round =
      round_of(change, node_.settings.training) && change.portion != Portion::part;
  if (budget(scope.is_relayed_).is_full_of_orphans()) {
    throw busy(caller,
               "it still works on calls whose clients have left, and max_bytes_in_flight is " +
                   format_bytes(budget_.limit()));
  }
  const auto* const push = change.as<PushGradients>();
  if (joins_round && push->round && change.portion == Portion::whole)
    return admit_to_named_round(scope, change, *push->round);
  // The change's message has waited for room already, but not in the relay's budget.
  if (scope.is_relayed_ && !joins_round) caller.check_room(scope.bytes_, true);
  scope.charge_ = caller.charge(
      scope.bytes_, joins_round ? Caller::Use::round : Caller::Use::change, scope.is_relayed_);
  if (changes_tables(change.kind())) scope.log_line_ = log_line_of(change);
}

// Its bytes do not count against its connection, which may have the other ranks still to bring.
void Dispatcher::admit_to_named_round(CallScope& scope, const Change& change, const Round& round) {
  const std::uint64_t bytes =
      held_bytes(change.tables(), change.dense(), scope.arrival_.message_bytes);
  scope.round_charge_ = round_budget_.admit({std::max(bytes, Caller::kLeastCharge), round});
  if (!scope.round_charge_) {
    throw busy(*scope.caller_,
               concat("it holds ", format_bytes(round_budget_.used()),
                      " of pushes that wait for their rounds, and max_bytes_in_flight is ",
                      format_bytes(budget_.limit())));
  }
  scope.charge_ = scope.caller_->charge(0, Caller::Use::round, scope.is_relayed_);
}

void Dispatcher::abandon(CallScope& scope, std::shared_ptr<const std::atomic<bool>> is_done) {
  if (scope.version_wait_) return node_.backend.abandon(*scope.version_wait_);
  node_.backend.abandon(state_of(scope.call_));
  budget(scope.is_relayed_)
      .add_orphan(std::move(is_done),
                  std::max({scope.bytes_, scope.arrival_.message_bytes, Caller::kLeastCharge}));
}

std::optional<Error> Dispatcher::conclude(CallScope& scope) {
  EMBANK_ASSERT(scope.version_wait_ == nullptr);
  scope.has_failed_ = true;
  if (scope.refusal_) return scope.refusal_;
  std::optional<Error> error = state_of(scope.call_).error();
  // The client library sends a call again after `busy`, and so waits for the node to come back.
  if (is_stopping_ && error && error->kind() == ErrorKind::unavailable && is_routed(scope.call_)) {
    error = Error(ErrorKind::busy, error->what());
  }
  if (const auto* const read = std::get_if<CallPtr<Read>>(&scope.call_); read && !error) {
    error = failure_of([&] { check_rows_sendable((*read)->request, (*read)->reply); });
  }
  scope.has_failed_ = error.has_value();
  if (!error)
    version_ = std::visit([](auto& typed) { return typed->reply.stamp.version; }, scope.call_);
  if (const auto* call = std::get_if<CallPtr<Change>>(&scope.call_)) record_change(scope, **call);
  return scope.original_ ? answer_reader(scope, std::move(error)) : error;
}

void Dispatcher::record_change(const CallScope& scope, const Call<Change>& call) {
  if (scope.is_relayed_) return;
  if (call.error()) {
    if (call.error()->kind() == ErrorKind::stale_push) traffic_.refusals[Traffic::stale].add();
    return;
  }
  if (call.reply.staleness) traffic_.staleness.record(static_cast<double>(*call.reply.staleness));
  if (!call.reply.applied || scope.log_line_.empty()) return;
  inform_(
      concat(scope.caller_->address(), " ", scope.log_line_, " at version ", call.reply.version));
}

Caller::Charge Dispatcher::end(CallScope& scope, bool has_unsent_replies) {
  // A relayed call is counted by the nodes that its parts reach.
  if (!scope.is_relayed_) {
    Traffic::Calls& calls = traffic_.calls[scope.count_.method];
    calls.seconds.record(std::chrono::duration<double>(Clock::now() - scope.arrival_.time).count());
    scope.has_failed_ ? calls.errors.add() : calls.ids.add(scope.count_.ids);
  }
  const bool may_pile_up = scope.bytes_ > FlightBudget::kAllowance || has_unsent_replies;
  if (scope.has_failed_ || request_of<Change>(scope.call_) || !may_pile_up) return nullptr;
  return std::move(scope.charge_);
}

void Dispatcher::note(Traffic::Refusal reason, std::string text) {
  traffic_.refusals[reason].add();
  const std::lock_guard lock(warnings_mutex_);
  if (const auto line = warnings_[reason].pass(std::move(text))) warn_(*line);
}

Error Dispatcher::busy(const Caller& caller, const std::string& why) {
  note(Traffic::busy, concat("asked ", caller.address(), " to try again: ", why));
  return {ErrorKind::busy, "the node is busy: " + why};
}

}  // namespace embank
