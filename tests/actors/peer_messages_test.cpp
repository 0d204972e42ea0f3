#include "actors/cluster/peer_messages.h"

#include <capnp/dynamic.h>
#include <capnp/serialize.h>

#include <cmath>
#include <cstring>
#include <random>

#include "schemas/peer.capnp.h"
#include "tests/support/checks.h"

namespace embank {
namespace {

using PeerMessage = peer_schema::Message;

// Lets `edit` read and change a message through the schema, and returns what it leaves.
template <class Root = PeerMessage>
std::string edited(const std::string& bytes, const auto& edit) {
  auto words = kj::heapArray<capnp::word>(bytes.size() / sizeof(capnp::word));
  std::memcpy(words.asBytes().begin(), bytes.data(), bytes.size());
  capnp::MallocMessageBuilder message;
  capnp::initMessageBuilderFromFlatArrayCopy(words, message);
  edit(message.getRoot<Root>());
  const auto flat = capnp::messageToFlatArray(message);
  return {flat.asChars().begin(), flat.asChars().size()};
}

std::string as_schema_text(const std::string& bytes) {
  std::string text;
  edited(bytes, [&](auto message) { text = kj::str(message.asReader()).cStr(); });
  std::erase(text, ' ');
  return text;
}

// Copies a struct as a later release might write it: with one more number and one more text. `to`
// has room for them.
void widen(capnp::AnyStruct::Reader from, capnp::AnyStruct::Builder to) {
  std::ranges::fill(std::span(to.getDataSection().begin(), to.getDataSection().size()), 0xff);
  std::copy_n(from.getDataSection().begin(), from.getDataSection().size(),
              to.getDataSection().begin());
  const unsigned pointers = from.getPointerSection().size();
  to.getPointerSection()[pointers].setAs<capnp::Text>("later");
  const auto words_for = [](auto inner) { return inner.getDataSection().size() / 8 + 1; };
  const auto pointers_for = [](auto inner) { return inner.getPointerSection().size() + 1; };
  for (unsigned i = 0; i < pointers; ++i) {
    const capnp::AnyPointer::Reader source = from.getPointerSection()[i];
    capnp::AnyPointer::Builder target = to.getPointerSection()[i];
    if (source.isStruct()) {
      const auto inner = source.getAs<capnp::AnyStruct>();
      widen(inner, target.initAsAnyStruct(words_for(inner), pointers_for(inner)));
    } else if (const auto list = source.getAs<capnp::AnyList>();
               list.getElementSize() == capnp::ElementSize::INLINE_COMPOSITE && list.size() > 0) {
      const auto items = list.as<capnp::List<capnp::AnyStruct>>();
      auto wider =
          target.initAsListOfAnyStruct(words_for(items[0]), pointers_for(items[0]), items.size());
      for (unsigned item = 0; item < items.size(); ++item) widen(items[item], wider[item]);
    } else {
      target.set(source);
    }
  }
}

std::string with_later_fields(const std::string& bytes) {
  return edited<capnp::AnyPointer>(bytes, [](capnp::AnyPointer::Builder root) {
    capnp::MallocMessageBuilder original;
    original.getRoot<capnp::AnyPointer>().set(root.asReader());
    widen(original.getRoot<capnp::AnyStruct>().asReader(), root.initAsAnyStruct(2, 2));
  });
}

std::string refusal_of(const auto& decode, const std::string& bytes) {
  const std::optional<Error> failure = failure_of([&] { decode(bytes); });
  if (failure && failure->kind() != ErrorKind::invalid_argument) FAIL(failure->what());
  return failure ? failure->what() : "";
}

bool is_refused_with(const std::string& append, const char* words) {
  return refusal_of(decode_append, append).find(words) != std::string::npos;
}

Heartbeat sample_heartbeat() {
  const StoredShard shard{19, 20, 21, 22, {{"rows", 24, 25}}, 23};
  return {.incarnation = 1,
          .serial = 2,
          .nonce = 3,
          .store = 4,
          .folder_id = 5,
          .stamp = {6, 7},
          .made_in = 8,
          .last_restore = 9,
          .logged = 10,
          .checkpoint = 11,
          .reloaded_for = 12,
          .failure = "failed",
          .oldest_ticket = 13,
          .expired = {14, 15},
          .published = 16,
          .log_bytes = 17,
          .progress = 18,
          .share = NodeFiles{28, 29, "full", true, {{shard}, {}}, {{"dense", 26, 27}}}};
}

Decision sample_decision() {
  return {20, {{21, 22, {23}}}, {{24, {25, 0.5, 26}}}, {{2, 27}, {1, 99}, {2, 28}}};
}

Append sample_append(Decision decision = sample_decision()) {
  return {.incarnation = 1,
          .epoch = 3,
          .serial = 4,
          .heard = 5,
          .nonce = 6,
          .order = Append::Order::follow,
          .order_id = 7,
          .reason = "why",
          .identity = NodeIdentity{8, {{{9, 10, true}}}},
          .after = 11,
          .decisions = {std::make_shared<Decision>(std::move(decision))},
          .void_after = 13,
          .voids = {12},
          .marker = Marker{14, 15, 16, false},
          .published = 17,
          .checkpoint_error = "error"};
}

Append append_that_creates_a_table() {
  return sample_append({1, {{1, 1}}, {}, {}, Change{CreateTable{{.name = "t", .dim = 3}}}});
}

std::vector<MovedRows> sample_moved_rows() {
  const auto floats = [](float one) { return Array<const float>::copy_of({{one}}); };
  return {{Array<const Id>::copy_of({{-1}}),
           floats(2),
           {floats(3), floats(4)},
           Array<const std::uint64_t>::copy_of({{5}}),
           Array<const Id>::copy_of({{6}}),
           Array<const std::uint64_t>::copy_of({{7}}),
           Array<const std::uint32_t>::copy_of({{8}})},
          {}};
}

void check_is_sample(const std::vector<MovedRows>& moved) {
  REQUIRE(moved.size() == 2);
  const auto& [ids, rows, slots, last_steps, pending, since, counts] = moved[0];
  CHECK(concat(ids[0], rows[0], slots.at(0)[0], slots.at(1)[0], last_steps[0], pending[0], since[0],
               counts[0]) == "-12345678");
}

Heartbeat heartbeat_with_vote() {
  return {.vote = MemberVote{30, {std::nullopt, sample_moved_rows()}}};
}

// It has one alter's decision, and asks for a vote on the next.
Append append_about_alters() {
  const Change alter{AlterTable{"t", R"({"max_rows": 9})"}};
  Append append = sample_append({1, {{1, 1}}, {}, {}, alter, sample_moved_rows()});
  append.rewrite = RewriteRequest{31, 32, true, alter, sample_moved_rows()};
  return append;
}

TEST_CASE("each field of a heartbeat has its place in the schema, and is read back") {
  const std::string bytes = encode(sample_heartbeat());
  CHECK(as_schema_text(bytes) ==
        "(heartbeat=(incarnation=1,serial=2,nonce=3,store=4,folderId=5,epoch=6,version=7,madeIn=8,"
        "lastRestore=9,logged=10,checkpoint=11,reloadedFor=12,loading=false,lostPart=false,"
        "missedAppend=false,acceptsLoss=false,logIsLost=false,leaving=false,failure=\"failed\","
        "oldestTicket=13,expired=[14,15],published=16,logBytes=17,progress=18,files=(checkpoint=28,"
        "node=29,failure=\"full\",diskFull=true,tables=[(shards=[(firstPartition=19,"
        "endPartition=20,rows=21,removed=22,pending=23,files=[(name=\"rows\",size=24,"
        "checksum=25)])]),(shards=[])],dense=[(name=\"dense\",size=26,checksum=27)])))");
  CHECK(encode(decode_heartbeat(bytes)) == bytes);
  CHECK_FALSE(decode_heartbeat(encode(Heartbeat())).share);
  for (const auto& [flag, text] : {std::pair(&Heartbeat::loading, "loading=true"),
                                   {&Heartbeat::lost_part, "lostPart=true"},
                                   {&Heartbeat::missed_append, "missedAppend=true"},
                                   {&Heartbeat::accepts_loss, "acceptsLoss=true"},
                                   {&Heartbeat::log_is_lost, "logIsLost=true"},
                                   {&Heartbeat::leaving, "leaving=true"}}) {
    Heartbeat heartbeat;
    heartbeat.*flag = true;
    CHECK(as_schema_text(encode(heartbeat)).find(text) != std::string::npos);
    CHECK(decode_heartbeat(encode(heartbeat)).*flag);
  }
}

TEST_CASE("each field of an append has its place in the schema, and is read back") {
  const std::string bytes = encode(sample_append(), 2);
  CHECK(as_schema_text(bytes) ==
        "(append=(member=2,incarnation=1,epoch=3,serial=4,heard=5,nonce=6,order=follow,orderId=7,"
        "reason=\"why\",identity=(store=8,epochs=[(id=9,start=10,restored=true)]),after=11,"
        "decisions=[(version=20,changes=[(client=21,sequence=22,unconfirmed=[23])],"
        "steps=[(table=24,number=25,lr=0.5,ranks=26)],tickets=[27,28])],voids=[12],voidAfter=13,"
        "marker=(checkpoint=14,version=15,isIncrement=true,parent=16,owed=false),published=17,"
        "keepsLog=false,checkpointError=\"error\",mayLeave=false))");
  CHECK(encode(decode_append(bytes), 2) == bytes);

  using enum Append::Order;
  for (const auto& [append, text] : {std::pair(Append{.keeps_log = true}, "keepsLog=true"),
                                     {Append{.may_leave = true}, "mayLeave=true"},
                                     {Append{.marker = Marker{}}, "=false,parent=0,owed=true"},
                                     {Append{.marker = Marker{.parent = 0}}, "=true,parent=0"},
                                     {Append{.order = answer}, "order=answer"},
                                     {Append{.order = wait}, "order=wait"},
                                     {Append{.order = reload}, "order=reload"},
                                     {Append{.order = leave}, "order=leave"},
                                     {Append{.order = lost}, "order=lost"}}) {
    CHECK(as_schema_text(encode(decode_append(encode(append, 1)), 1)).find(text) !=
          std::string::npos);
  }

  const Append creation = decode_append(encode(append_that_creates_a_table(), 1));
  const Change& request = creation.decisions.at(0)->commit_request.value();
  CHECK(request.portion == Portion::commit_request);
  CHECK(std::get<CreateTable>(request.operation).spec.dim == 3);
}

TEST_CASE("a vote is read back with its refusal, or with the rows that leave") {
  const MemberVote yes = decode_heartbeat(encode(heartbeat_with_vote())).vote.value();
  CHECK(yes.request == 30);
  CHECK_FALSE(yes.vote.refusal);
  check_is_sample(yes.vote.leaving);

  const std::string no =
      encode(Heartbeat{.vote = MemberVote{30, {Error(ErrorKind::out_of_capacity, "full")}}});
  const auto check_read_as = [](ErrorKind kind, const std::string& bytes) {
    const Error refusal = decode_heartbeat(bytes).vote.value().vote.refusal.value();
    testing::check_refused(kind, "full", [&] { throw Error(refusal); });
  };
  check_read_as(ErrorKind::out_of_capacity, no);
  check_read_as(ErrorKind::unavailable, edited(no, [](PeerMessage::Builder message) {
                  message.getHeartbeat().getVote().setError(200);
                }));
  CHECK_FALSE(decode_heartbeat(encode(Heartbeat())).vote);
}

TEST_CASE("a request for a vote and a decision are read back with their moved rows") {
  const std::string bytes = encode(append_about_alters(), 1);
  CHECK(as_schema_text(bytes).find("rewrite=(id=31,version=32,owed=true,") != std::string::npos);
  const Append append = decode_append(bytes);
  CHECK(encode(append, 1) == bytes);
  const RewriteRequest& request = append.rewrite.value();
  CHECK(std::get<AlterTable>(request.commit_request.value().operation).options ==
        R"({"max_rows": 9})");
  check_is_sample(request.moved);
  check_is_sample(append.decisions.at(0)->moved);
}

TEST_CASE("an append larger than the scratch space is read back, and leaves nothing behind") {
  const std::string small = encode(sample_append(), 2);
  Append large = sample_append();
  large.decisions.resize(4096, large.decisions.front());
  const std::string bytes = encode(large, 2);
  CHECK(encode(decode_append(bytes), 2) == bytes);
  CHECK(encode(sample_append(), 2) == small);
}

TEST_CASE("fields of a later release are ignored") {
  const std::string heartbeat = encode(sample_heartbeat());
  const std::string append = encode(sample_append(), 2);
  CHECK(with_later_fields(append).size() > append.size());
  CHECK(encode(decode_heartbeat(with_later_fields(heartbeat))) == heartbeat);
  CHECK(encode(decode_append(with_later_fields(append)), 2) == append);
}

TEST_CASE("an unknown order, kind of message or kind of change is refused") {
  const std::string append = encode(append_that_creates_a_table(), 1);
  const auto later_order = [](PeerMessage::Builder message) {
    message.getAppend().setOrder(static_cast<peer_schema::Append::Order>(6));
  };
  const auto later_kind = [](auto message) { message.getDataSection()[0] = 2; };
  const auto later_change = [](PeerMessage::Builder message) {
    // The kind follows the record's length and its ticket.
    message.getAppend().getDecisions()[0].getCommitRequest()[16] = 100;
  };
  CHECK(is_refused_with(edited(append, later_order), "order 6"));
  CHECK(is_refused_with(edited<capnp::AnyStruct>(append, later_kind), "kind 2"));
  CHECK(is_refused_with(edited(append, later_change), "unknown kind"));
  CHECK(is_refused_with(encode(Heartbeat()), "no append"));
  CHECK(refusal_of(decode_heartbeat, append) != "");
}

TEST_CASE("a decision that no lead can have made is refused") {
  CHECK(is_refused_with(encode(sample_append({1}), 1), "names no change"));
  CHECK(is_refused_with(encode(sample_append({1, {{1, 1}}, {{1, {1, NAN}}}}), 1), "steps"));
}

TEST_CASE("damaged peer messages are read or refused, and short ones are refused") {
  std::mt19937 random(1);
  const auto sweep = [&](const auto& decode, const std::string& bytes) {
    for (std::size_t at = 0; at < bytes.size(); ++at) {
      CHECK(refusal_of(decode, bytes.substr(0, at)) != "");
      std::string damaged = bytes;
      damaged[at] = static_cast<char>(random());
      refusal_of(decode, damaged);
    }
  };
  sweep(decode_heartbeat, encode(sample_heartbeat()));
  sweep(decode_append, encode(append_that_creates_a_table(), 1));
  sweep(decode_heartbeat, encode(heartbeat_with_vote()));
  sweep(decode_append, encode(append_about_alters(), 1));
}

TEST_CASE("a list that claims more elements than its message has words is refused") {
  CHECK(refusal_of(decode_heartbeat,
                   edited(encode(sample_heartbeat()), [](PeerMessage::Builder message) {
                     capnp::AnyStruct::Builder files = message.getHeartbeat().getFiles();
                     files.getPointerSection()[1].initAsListOfAnyStruct(0, 0, 100'000);
                   })) != "");
}

TEST_CASE("the handshake compares the version, and the terms that both nodes know") {
  const std::string ours = terms_of({});
  const std::string preface = ours.substr(0, ours.find('\0') + 1);
  const auto with_term = [&](const char* name) {
    return preface + edited<peer_schema::Terms>(ours.substr(preface.size()), [&](auto terms) {
             auto term = terms.initTerms(1)[0];
             term.setName(name);
             term.setValue("7");
           });
  };
  CHECK(preface == std::string(R"({"the protocol version":4})") + '\0');
  CHECK(difference_in_terms(ours, ours) == "");
  CHECK(difference_in_terms(ours, with_term("later")) == "");
  CHECK(difference_in_terms(with_term("later"), ours) == "");
  CHECK(difference_in_terms(ours, with_term("[training] max_staleness"))
            .ends_with("max_staleness is 7, and for the lead not set"));
  CHECK(difference_in_terms(ours, R"({"the protocol version":2,"the number of nodes":0})")
            .ends_with("the protocol version is 2, and for the lead 4"));
  for (std::size_t size = 0; size < ours.size(); ++size) {
    CHECK(difference_in_terms(ours, ours.substr(0, size)) != "");
  }
}

}  // namespace
}  // namespace embank
