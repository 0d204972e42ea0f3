#include "actors/cluster/peer_messages.h"

#include <capnp/serialize.h>

#include "core/model/errors.h"
#include "core/specs/options.h"
#include "core/specs/spec_json.h"
#include "schemas/peer.capnp.h"

namespace embank {
namespace {

using Numbers = std::vector<std::uint64_t>;
using Terms = std::vector<std::pair<std::string, std::string>>;
using WireOrder = peer_schema::Append::Order;

constexpr const char* kVersionTerm = "the protocol version";

auto to_wire(const auto& number) {
  return number;
}
auto to_wire(const std::string& text) {
  return capnp::Text::Reader(text.c_str(), text.size());
}
auto to_wire(const Numbers& numbers) {
  return kj::arrayPtr(numbers.data(), numbers.size());
}
auto to_wire(Append::Order order) {
  return static_cast<WireOrder>(order);
}

auto from_wire(auto number) {
  return number;
}
std::string from_wire(capnp::Text::Reader text) {
  return {text.begin(), text.size()};
}
Numbers from_wire(capnp::List<std::uint64_t>::Reader list) {
  Numbers numbers;
  for (const std::uint64_t number : list) numbers.push_back(number);
  return numbers;
}
Append::Order from_wire(WireOrder order) {
  const auto number = static_cast<std::size_t>(order);
  if (order <= WireOrder::FOLLOW) return static_cast<Append::Order>(number);
  throw invalid_argument("a peer's message has order ", number, ", which is of a later release");
}

template <class Wire>
concept IsBuilder = requires(Wire wire) { wire.asReader(); };

// Each code_ function lists a struct's fields once, so that the two directions cannot drift apart.
// It writes them if `wire` is a Builder, and reads them if it is a Reader.
// clang-format off
#define FIELD(Name, value) \
  if constexpr (IsBuilder<decltype(wire)>) wire.set##Name(to_wire(value)); \
  else (value) = from_wire(wire.get##Name())
#define OPTIONAL(Name, value, code) \
  if constexpr (IsBuilder<decltype(wire)>) { if (value) code(wire.init##Name(), *(value)); } \
  else if (wire.has##Name()) code(wire.get##Name(), (value).emplace())
#define LIST(Name, items, code) \
  if constexpr (IsBuilder<decltype(wire)>) { \
    auto item = (items).begin(); \
    for (auto each : wire.init##Name((items).size())) code(each, *item++); \
  } else for (auto each : wire.get##Name()) code(each, (items).emplace_back())
// clang-format on

// What is decoded from a record's body shares its memory, so the body is copied out of the message.
Array<const std::byte> copy_body(capnp::Data::Reader bytes) {
  return Array<const std::byte>::copy_of(std::as_bytes(std::span(bytes.begin(), bytes.size())));
}

// A decision and a rewrite request both have these two fields.
void code_change_and_moved(auto wire, auto& owner) {
  if constexpr (IsBuilder<decltype(wire)>) {
    // A commit request's arrays are empty, so the record's fields are its whole body.
    if (owner.commit_request)
      wire.setCommitRequest(
          to_wire(encode(LoggedChange{0, *owner.commit_request}).fields).asBytes());
    if (!owner.moved.empty()) wire.setMoved(to_wire(encode_moved(owner.moved)).asBytes());
  } else {
    if (wire.hasCommitRequest()) {
      owner.commit_request = decode_change(copy_body(wire.getCommitRequest())).change;
      owner.commit_request->portion = Portion::commit_request;
    }
    if (wire.hasMoved()) owner.moved = decode_moved(copy_body(wire.getMoved()));
  }
}

void code_rewrite(auto wire, auto& request) {
  FIELD(Id, request.id);
  FIELD(Version, request.version);
  FIELD(Owed, request.owed);
  code_change_and_moved(wire, request);
}

void code_vote(auto wire, auto& member) {
  FIELD(Request, member.request);
  auto& [refusal, leaving] = member.vote;
  if constexpr (IsBuilder<decltype(wire)>) {
    if (!leaving.empty()) wire.setLeaving(to_wire(encode_moved(leaving)).asBytes());
    if (!refusal) return;
    wire.setError(static_cast<std::uint8_t>(refusal->kind()));
    wire.setMessage(refusal->what());
  } else {
    if (wire.hasLeaving()) leaving = decode_moved(copy_body(wire.getLeaving()));
    if (wire.getError() == 0) return;
    const bool is_known = wire.getError() <= static_cast<std::uint8_t>(ErrorKind::busy);
    refusal = Error(is_known ? static_cast<ErrorKind>(wire.getError()) : ErrorKind::unavailable,
                    from_wire(wire.getMessage()));
  }
}

void code_file(auto wire, auto& file) {
  FIELD(Name, file.name);
  FIELD(Size, file.size);
  FIELD(Checksum, file.checksum);
}

void code_shard(auto wire, auto& shard) {
  FIELD(FirstPartition, shard.first_partition);
  FIELD(EndPartition, shard.end_partition);
  FIELD(Rows, shard.rows);
  FIELD(Removed, shard.removed);
  FIELD(Pending, shard.pending);
  LIST(Files, shard.files, code_file);
}

void code_table(auto wire, auto& shards) {
  LIST(Shards, shards, code_shard);
}

void code_node_files(auto wire, auto& files) {
  FIELD(Checkpoint, files.checkpoint);
  FIELD(Node, files.node);
  FIELD(Failure, files.failure);
  FIELD(DiskFull, files.disk_full);
  LIST(Tables, files.tables, code_table);
  LIST(Dense, files.dense, code_file);
}

void code_heartbeat(auto wire, auto& heartbeat) {
  FIELD(Incarnation, heartbeat.incarnation);
  FIELD(Serial, heartbeat.serial);
  FIELD(Nonce, heartbeat.nonce);
  FIELD(Store, heartbeat.store);
  FIELD(FolderId, heartbeat.folder_id);
  FIELD(Epoch, heartbeat.stamp.epoch);
  FIELD(Version, heartbeat.stamp.version);
  FIELD(MadeIn, heartbeat.made_in);
  FIELD(LastRestore, heartbeat.last_restore);
  FIELD(Logged, heartbeat.logged);
  FIELD(Checkpoint, heartbeat.checkpoint);
  FIELD(ReloadedFor, heartbeat.reloaded_for);
  FIELD(Loading, heartbeat.loading);
  FIELD(LostPart, heartbeat.lost_part);
  FIELD(MissedAppend, heartbeat.missed_append);
  FIELD(AcceptsLoss, heartbeat.accepts_loss);
  FIELD(LogIsLost, heartbeat.log_is_lost);
  FIELD(Leaving, heartbeat.leaving);
  FIELD(Failure, heartbeat.failure);
  FIELD(OldestTicket, heartbeat.oldest_ticket);
  FIELD(Expired, heartbeat.expired);
  FIELD(Published, heartbeat.published);
  FIELD(LogBytes, heartbeat.log_bytes);
  FIELD(Progress, heartbeat.progress);
  OPTIONAL(Files, heartbeat.share, code_node_files);
  OPTIONAL(Vote, heartbeat.vote, code_vote);
}

void code_epoch(auto wire, auto& epoch) {
  FIELD(Id, epoch.id);
  FIELD(Start, epoch.start);
  FIELD(Restored, epoch.restored);
}

void code_identity(auto wire, auto& identity) {
  FIELD(Store, identity.store);
  LIST(Epochs, identity.history.epochs, code_epoch);
}

void code_marker(auto wire, auto& marker) {
  FIELD(Checkpoint, marker.checkpoint);
  FIELD(Version, marker.version);
  FIELD(Owed, marker.owed);
  if constexpr (IsBuilder<decltype(wire)>) {
    wire.setIsIncrement(marker.parent.has_value());
    wire.setParent(marker.parent.value_or(0));
  } else if (wire.getIsIncrement()) {
    marker.parent = wire.getParent();
  }
}

void code_change_id(auto wire, auto& id) {
  FIELD(Client, id.client);
  FIELD(Sequence, id.sequence);
  FIELD(Unconfirmed, id.unconfirmed);
}

void code_hyperparameters(auto wire, auto& step) {
  FIELD(Momentum, step.momentum);
  FIELD(Nesterov, step.nesterov);
  FIELD(Beta1, step.beta1);
  FIELD(Beta2, step.beta2);
  FIELD(Eps, step.eps);
  FIELD(WeightDecay, step.weight_decay);
  FIELD(CouplesDecay, step.couples_decay);
  FIELD(ScalesEps, step.scales_eps);
}

void code_step(auto wire, auto& table_step) {
  FIELD(Table, table_step.first);
  FIELD(Number, table_step.second.number);
  FIELD(Lr, table_step.second.lr);
  FIELD(Ranks, table_step.second.ranks);
  auto& shared = table_step.second.hyperparameters;
  if constexpr (IsBuilder<decltype(wire)>) {
    if (shared) code_hyperparameters(wire.initHyperparameters(), *shared);
  } else if (wire.hasHyperparameters()) {
    Hyperparameters given;
    code_hyperparameters(wire.getHyperparameters(), given);
    shared = std::make_shared<const Hyperparameters>(given);
  }
}

void code_decision(auto wire, auto& decision) {
  FIELD(Version, decision.version);
  LIST(Changes, decision.changes, code_change_id);
  LIST(Steps, decision.steps, code_step);
  code_change_and_moved(wire, decision);
}

void write_decision(peer_schema::Decision::Builder wire, const Decision& decision, NodeNumber to) {
  code_decision(wire, decision);
  auto tickets = wire.initTickets(std::ranges::count(decision.parts, to, &PartTicket::node));
  unsigned next = 0;
  for (const PartTicket& part : decision.parts) {
    if (part.node == to) tickets.set(next++, part.number);
  }
}

Decision read_decision(peer_schema::Decision::Reader wire, NodeNumber to) {
  Decision decision;
  code_decision(wire, decision);
  for (const Ticket ticket : wire.getTickets()) decision.parts.push_back({to, ticket});
  return checked(std::move(decision));
}

void code_append(auto wire, auto& append) {
  FIELD(Incarnation, append.incarnation);
  FIELD(Epoch, append.epoch);
  FIELD(Serial, append.serial);
  FIELD(Heard, append.heard);
  FIELD(Nonce, append.nonce);
  FIELD(Order, append.order);
  FIELD(OrderId, append.order_id);
  FIELD(Reason, append.reason);
  OPTIONAL(Identity, append.identity, code_identity);
  FIELD(After, append.after);
  FIELD(Voids, append.voids);
  FIELD(VoidAfter, append.void_after);
  OPTIONAL(Marker, append.marker, code_marker);
  FIELD(Published, append.published);
  FIELD(KeepsLog, append.keeps_log);
  FIELD(CheckpointError, append.checkpoint_error);
  FIELD(MayLeave, append.may_leave);
  OPTIONAL(Rewrite, append.rewrite, code_rewrite);
}

template <class Root>
std::string write_message(const auto& write) {
  // Most messages fit into this segment, which the builder leaves zeroed for the next one.
  thread_local auto scratch = Numbers(8192);
  capnp::MallocMessageBuilder message(
      kj::arrayPtr(reinterpret_cast<capnp::word*>(scratch.data()), scratch.size()));
  write(message.initRoot<Root>());
  std::string bytes(capnp::computeSerializedSizeInWords(message) * sizeof(capnp::word), '\0');
  kj::ArrayOutputStream stream(kj::arrayPtr(bytes.data(), bytes.size()).asBytes());
  capnp::writeMessage(stream, message);
  return bytes;
}

template <class Root>
auto read_message(std::string_view bytes, const auto& read) try {
  // A string need not be aligned for words, so the reader gets a copy.
  auto words = kj::heapArray<capnp::word>(bytes.size() / sizeof(capnp::word));
  std::copy_n(bytes.data(), words.asChars().size(), words.asChars().begin());
  // No word is read twice, so this limit stops only pointers that make a message seem larger.
  capnp::FlatArrayMessageReader message(words, {.traversalLimitInWords = words.size()});
  return read(message.getRoot<Root>());
} catch (const kj::Exception& error) {
  throw invalid_argument("a peer's message is malformed: ",
                         printable(error.getDescription().cStr()));
}

Error wrong_kind(peer_schema::Message::Reader message, const char* expected) {
  return invalid_argument("a peer's message of kind ", static_cast<unsigned>(message.which()),
                          " holds no ", expected);
}

std::string shown_as_term(const Json& value) {
  return value.is_null() ? "not set" : to_text(value);
}

// The protocol version is the first term. If it is not ours, nothing after it is read.
Terms read_terms(std::string_view bytes) {
  const std::string_view preface = bytes.substr(0, bytes.find('\0'));
  const Json start = is_nested_too_deeply(preface) ? Json() : Json::parse(preface, nullptr, false);
  const Json version = start.is_object() ? start.value(kVersionTerm, Json()) : Json();
  Terms terms{{kVersionTerm, shown_as_term(version)}};
  if (version != peer_schema::PROTOCOL_VERSION) return terms;
  bytes.remove_prefix(std::min(preface.size() + 1, bytes.size()));
  read_message<peer_schema::Terms>(bytes, [&](auto wire) {
    for (auto term : wire.getTerms())
      terms.emplace_back(from_wire(term.getName()), from_wire(term.getValue()));
  });
  return terms;
}

}  // namespace

std::string encode(const Heartbeat& heartbeat) {
  return write_message<peer_schema::Message>(
      [&](auto message) { code_heartbeat(message.initHeartbeat(), heartbeat); });
}

std::string encode(const Append& append, NodeNumber to) {
  return write_message<peer_schema::Message>([&](auto message) {
    auto wire = message.initAppend();
    code_append(wire, append);
    wire.setMember(to);
    auto decision = append.decisions.begin();
    for (auto each : wire.initDecisions(append.decisions.size()))
      write_decision(each, **decision++, to);
  });
}

Heartbeat decode_heartbeat(const std::string& bytes) {
  return read_message<peer_schema::Message>(bytes, [](auto message) {
    if (!message.hasHeartbeat()) throw wrong_kind(message, "heartbeat");
    Heartbeat heartbeat;
    code_heartbeat(message.getHeartbeat(), heartbeat);
    return heartbeat;
  });
}

Append decode_append(const std::string& bytes) {
  return read_message<peer_schema::Message>(bytes, [](auto message) {
    if (!message.hasAppend()) throw wrong_kind(message, "append");
    const auto wire = message.getAppend();
    Append append;
    code_append(wire, append);
    for (auto each : wire.getDecisions())
      append.decisions.push_back(std::make_shared<Decision>(read_decision(each, wire.getMember())));
    return append;
  });
}

std::string terms_of(const StoreSettings& settings) {
  const std::vector<NodeAddress>& nodes = settings.cluster.nodes();
  Json terms{{"the number of nodes", nodes.size()}};
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    terms[concat("the name of node ", i + 1)] = nodes[i].name;
    terms[concat("the address of node ", quote(nodes[i].name))] = nodes[i].address;
  }
  const Json training = as_configured(settings.training);
  for (const auto& item : training.items()) terms["[training] " + item.key()] = item.value();
  const StorageSettings& storage = settings.storage;
  terms["having a data_dir"] = !storage.data_dir.empty();
  terms["having a [checkpoint] dir"] = storage.has_checkpoints();
  terms["[storage] durability"] = durability_name(storage.durability);
  terms["[limits] max_push_bytes"] = settings.max_push_bytes;
  const std::string message = write_message<peer_schema::Terms>([&](auto wire) {
    auto item = terms.begin();
    for (auto term : wire.initTerms(terms.size())) {
      term.setName(to_wire(item.key()));
      term.setValue(to_wire(shown_as_term(*item++)));
    }
  });
  return to_text(Json{{kVersionTerm, peer_schema::PROTOCOL_VERSION}}) + '\0' + message;
}

std::string difference_in_terms(const std::string& of_lead, const std::string& of_member) {
  Terms member;
  if (const auto failure = failure_of([&] { member = read_terms(of_member); }))
    return failure->what();
  for (const auto& [name, value] : read_terms(of_lead)) {
    const auto other = std::ranges::find(member, name, &Terms::value_type::first);
    if (other == member.end() || other->second == value) continue;
    return concat("its layout differs from the lead's: ", name, " is ", printable(other->second),
                  ", and for the lead ", printable(value));
  }
  return "";
}

}  // namespace embank
