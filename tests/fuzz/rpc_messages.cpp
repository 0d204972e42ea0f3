#include "tests/fuzz/rpc_messages.h"

#include <capnp/dynamic.h>
#include <capnp/rpc.capnp.h>
#include <capnp/serialize.h>

#include "core/specs/spec_json.h"
#include "net/message_stream.h"
#include "schemas/wire.h"
#include "tests/fuzz/mutations.h"
#include "tests/fuzz/workloads.h"

namespace embank::fuzz {
namespace {

using capnp::DynamicStruct;
using capnp::DynamicValue;
using RpcMessage = capnp::rpc::Message;
using Methods = schema::Store;

kj::Array<capnp::word> words_of(std::string_view bytes) {
  auto words = kj::heapArray<capnp::word>(bytes.size() / sizeof(capnp::word));
  bytes.copy(words.asChars().begin(), words.asChars().size());
  return words;
}

std::string framed(capnp::MessageBuilder& message) {
  const kj::Array<capnp::word> words = capnp::messageToFlatArray(message);
  return {words.asChars().begin(), words.asChars().end()};
}

std::string finish_message(std::uint32_t question) {
  capnp::MallocMessageBuilder message;
  message.initRoot<RpcMessage>().initFinish().setQuestionId(question);
  return framed(message);
}

class Conversation {
 public:
  Conversation() {
    capnp::MallocMessageBuilder message;
    message.initRoot<RpcMessage>().initBootstrap();
    stream = framed(message);
  }

  template <class Params, class Fill>
  void call(const char* method, Fill fill) {
    capnp::MallocMessageBuilder message;
    auto call = message.initRoot<RpcMessage>().initCall();
    call.setQuestionId(++questions_);
    call.initTarget().initPromisedAnswer();
    call.setInterfaceId(capnp::typeId<Methods>());
    call.setMethodId(capnp::Schema::from<Methods>().getMethodByName(method).getOrdinal());
    fill(call.initParams().getContent().initAs<Params>());
    stream += framed(message);
  }

  template <class Params>
  void change(const char* method, const Change& change, bool split = false) {
    call<Params>(method, [&](typename Params::Builder params) {
      if constexpr (requires { params.initTables(0); }) {
        wire::write_all(params.initTables(change.tables().size()), change.tables());
      }
      if constexpr (requires { params.initDense(0); }) {
        wire::write_all(params.initDense(change.dense().size()), change.dense());
      }
      if constexpr (requires { params.setRank(0); }) params.setRank(pushes_++ % 2);
      if constexpr (requires { params.setSplit(true); }) params.setSplit(split);
    });
  }

  void read(const char* method) {
    call<schema::ReadRequest>(method, [](auto params) {
      wire::write(params.initTables(1)[0], ReadPart{{"t"}, Array<const Id>::borrow(kSampleIds)});
    });
  }

  std::string stream;

 private:
  std::uint32_t questions_ = 0;
  std::int64_t pushes_ = 0;
};

Conversation opening(const std::string& spec) {
  Conversation talk;
  talk.call<Methods::LoginParams>("login", [](auto params) { params.setToken(kWriteToken); });
  talk.call<Methods::CreateTableParams>("createTable", [&](auto params) {
    params.setTable("t");
    params.setSpec(spec);
  });
  talk.change<Methods::PushParams>("push",
                                   change_of(ChangeKind::push, parse_spec("t", spec), 0, 6));
  return talk;
}

std::string about_rows(const std::string& text) {
  const TableSpec spec = parse_spec("t", text);
  Conversation talk = opening(text);
  talk.change<Methods::PushParams>("push", change_of(ChangeKind::push, spec, 1, 2));
  talk.change<Methods::AssignParams>("assign", change_of(ChangeKind::assign, spec, 3, 1));
  talk.change<Methods::RemoveParams>("remove", change_of(ChangeKind::remove, spec, 2, 1));
  for (const char* method : {"pull", "retrieve", "contains"}) talk.read(method);
  talk.call<Methods::ScanParams>("scan", [](auto params) { params.setTable("t"); });
  return talk.stream;
}

std::string about_alters_and_drafts(const std::string& spec) {
  constexpr TableId kDraft = 2;
  Conversation talk = opening(spec);
  talk.call<Methods::CreateDraftParams>("createDraft", [&](auto params) {
    params.setTable("t");
    params.setSpec(spec);
  });
  auto rows =
      std::get<AssignRows>(change_of(ChangeKind::assign, parse_spec("t", spec), 2, 2).operation);
  rows.tables[0].table.id = kDraft;
  talk.change<Methods::AssignParams>("assign", {rows});
  talk.call<Methods::PublishDraftsParams>("publishDrafts", [](auto params) {
    auto draft = params.initDrafts(1)[0];
    draft.setTable("t");
    draft.setDraftId(kDraft);
    draft.setIfTaken(schema::Publication::IfTaken::MERGE);
  });
  talk.call<Methods::AlterTableParams>("alterTable", [](auto params) {
    params.setTable("t");
    params.setOptions(
        R"({"optimizer": "adam", "dtype": "float16", "max_rows": 9, "ttl_steps": 4})");
  });
  talk.read("retrieve");
  talk.call<Methods::RenameTableParams>("renameTable", [](auto params) {
    params.setTable("t");
    params.setNewName("w");
  });
  return talk.stream;
}

std::string about_dense_parameters() {
  Conversation talk;
  PushGradients change{.dense = {whole_tensor("b", {}), whole_tensor("w", {2, 2})}};
  talk.call<Methods::InitDenseParams>("initDense", [&](auto params) {
    wire::write_all(params.initDense(2), change.dense);
    params.setOptimizer(R"({"kind": "rowwise_adagrad"})");
  });
  talk.change<Methods::AssignDenseParams>("assignDense", {change});
  talk.change<Methods::PushParams>("push", {change});
  change.dense[1].rows = Array<const Id>::borrow(std::span(kSampleIds).first(2));
  talk.change<Methods::PushParams>("push", {change});
  talk.call<Methods::PullDenseParams>("pullDense", [](auto) {});
  talk.call<Methods::MoreDenseParams>("moreDense", [](auto) {});
  return talk.stream;
}

std::string about_splits_and_retries(const std::string& spec) {
  Conversation talk = opening(spec);
  const Change push = change_of(ChangeKind::push, parse_spec("t", spec), 0, 2);
  talk.call<Methods::HelloParams>("hello", [](auto) {});
  talk.call<Methods::BeginSplitParams>(
      "beginSplit", [&](auto params) { params.setBytes(2 * payload_bytes(push)); });
  talk.change<Methods::AddPartsParams>("addParts", push);
  talk.change<Methods::PushParams>("push", push, true);

  // As every new node names its first client.
  const ChangeId id{
      ThreadlessNode(std::make_shared<testing::MemoryFiles>(), {}).ask(Hello()).client, 2, {1}};
  talk.call<Methods::DropTableParams>("dropTable", [&](auto params) {
    params.setTable("t");
    wire::write(params.initChange(), id);
  });
  talk.call<Methods::ResolveParams>("resolve",
                                    [&](auto params) { wire::write(params.initChange(), id); });
  return talk.stream;
}

std::string about_checkpoints(const std::string& spec) {
  Conversation talk = opening(spec);
  talk.call<Methods::AddExtraParams>("addExtra", [](auto params) {
    params.setName("position");
    params.initBytes(8);
  });
  talk.call<Methods::CheckpointParams>("checkpoint", [](auto params) {
    params.setJob(1);
    params.setTag("w");
  });
  talk.call<Methods::AwaitJobParams>("awaitJob", [](auto params) { params.setJob(1); });
  talk.call<Methods::CheckpointsParams>("checkpoints", [](auto) {});
  talk.call<Methods::ReadCheckpointParams>("readCheckpoint", [](auto params) {
    params.setDirectory("000001-v2");
    params.setFile(kManifestName);
    params.setSize(100);
  });
  talk.call<Methods::RestoreParams>("restore", [](auto params) { params.setJob(2); });
  talk.call<Methods::UntagParams>("untag", [](auto params) {
    params.setJob(3);
    params.setTag("w");
  });
  talk.call<Methods::DescribeParams>("describe", [](auto params) {
    params.initTables(1).set(0, "t");
    params.setUsage(true);
    params.setEverything(true);
  });
  return talk.stream;
}

std::string about_large_messages_and_readers(const std::string& spec) {
  Conversation talk = opening(spec);
  talk.call<Methods::AddExtraParams>(
      "addExtra", [](auto params) { params.initBytes(PooledMessageStream::kAheadBytes); });
  talk.call<Methods::LoginParams>("login", [](auto params) { params.setToken(kReadToken); });
  talk.call<Methods::HelloParams>("hello", [](auto) {});
  talk.call<Methods::CreateTableParams>("createTable", [&](auto params) {
    params.setTable("t");
    params.setSpec(spec);
  });
  return talk.stream;
}

void mutate_struct(DynamicStruct::Builder value, Dice& dice);

// Of a field or an element that is neither a struct nor a list.
template <class Set>
void mutate_plain(DynamicValue::Reader old, capnp::Type type, Dice& dice, Set set) {
  if (old.getType() == DynamicValue::TEXT) {
    std::string text = wire::read(old.as<capnp::Text>());
    static constexpr std::array kNames{"t", "w", "b", "", "..", kReadToken, R"({"dim":1})"};
    dice.one_in(6)          ? void(text = dice.pick(kNames))
    : text.starts_with('{') ? mutate_json_text(text, dice)
                            : mutate_bytes(text);
    set(wire::text(text));
  } else if (old.getType() == DynamicValue::DATA) {
    const auto data = old.as<capnp::Data>().asChars();
    std::string bytes(data.begin(), data.end());
    bytes.empty() ? void(bytes.resize(4 * dice.below(13))) : mutate_words(bytes, dice);
    set(capnp::Data::Reader(reinterpret_cast<const kj::byte*>(bytes.data()), bytes.size()));
  } else if (type.isBool()) {
    set(!old.as<bool>());
  } else if (type.isEnum()) {
    set(capnp::DynamicEnum(type.asEnum(), dice.below(5)));
  } else if (type.isFloat64()) {
    static constexpr std::array kReals{0.0, 0.5, -1.0, 3e38, 1e300, double{NAN}};
    set(dice.pick(kReals));
  } else if (type.isInt64()) {
    set(static_cast<std::int64_t>(awkward_number(old.as<std::int64_t>(), dice)));
  } else if (type.isUInt64() || type.isUInt32()) {
    const std::uint64_t number = awkward_number(old.as<std::uint64_t>(), dice);
    set(type.isUInt64() ? number : static_cast<std::uint32_t>(number));
  }
}

void mutate_list(DynamicStruct::Builder owner, capnp::StructSchema::Field field, Dice& dice) {
  auto list = owner.get(field).as<capnp::DynamicList>();
  const capnp::Type type = field.getType().asList().getElementType();
  if (list.size() == 0 || dice.one_in(5)) {
    const auto old = owner.disown(field);
    const unsigned size = list.size();
    auto next = owner.init(field, dice.one_in(4) ? size / 2 : size + 1).as<capnp::DynamicList>();
    for (unsigned i = 0; size > 0 && i < next.size(); ++i) {
      next.set(i, old.getReader().as<capnp::DynamicList>()[i % size]);
    }
    return;
  }
  const unsigned at = dice.below(list.size());
  if (type.isStruct()) return mutate_struct(list[at].as<DynamicStruct>(), dice);
  mutate_plain(list.asReader()[at], type, dice,
               [&](const DynamicValue::Reader& value) { list.set(at, value); });
}

void mutate_struct(DynamicStruct::Builder value, Dice& dice) {
  const auto fields = value.getSchema().getFields();
  if (fields.size() == 0) return;
  const auto field = fields[dice.below(fields.size())];
  const capnp::Type type = field.getType();
  const bool is_in_union =
      field.getProto().getDiscriminantValue() != capnp::schema::Field::NO_DISCRIMINANT;
  if (is_in_union) value.clear(field);
  if (type.isStruct()) return mutate_struct(value.get(field).as<DynamicStruct>(), dice);
  if (type.isList()) return mutate_list(value, field, dice);
  mutate_plain(value.asReader().get(field), type, dice,
               [&](const DynamicValue::Reader& next) { value.set(field, next); });
}

// Throws unless it is a well-formed call.
template <class Edit>
void edit_call(std::string& bytes, Edit edit) {
  const kj::Array<capnp::word> words = words_of(bytes);
  capnp::FlatArrayMessageReader reader(words, {.traversalLimitInWords = 1 << 14});
  if (!reader.getRoot<RpcMessage>().isCall()) throw invalid_argument("it is no call");
  capnp::MallocMessageBuilder message;
  message.setRoot(reader.getRoot<RpcMessage>());
  edit(message.getRoot<RpcMessage>().getCall());
  bytes = framed(message);
}

void mutate_call(capnp::rpc::Call::Builder call, Dice& dice) {
  const auto methods = capnp::Schema::from<Methods>().getMethods();
  if (call.getMethodId() >= methods.size() || dice.one_in(30)) {
    return call.setMethodId(dice.below(methods.size() + 1));
  }
  const capnp::StructSchema params = methods[call.getMethodId()].getParamType();
  mutate_struct(call.getParams().getContent().getAs<DynamicStruct>(params), dice);
}

}  // namespace

std::vector<std::string> split_messages(std::string_view stream) {
  const kj::Array<capnp::word> words = words_of(stream);
  std::vector<std::string> messages;
  std::size_t at = 0;
  while (at < words.size()) {
    const std::size_t size = capnp::expectedSizeInWordsFromPrefix(words.slice(at, words.size()));
    if (size > words.size() - at) break;
    messages.emplace_back(stream.substr(at * sizeof(capnp::word), size * sizeof(capnp::word)));
    at += size;
  }
  stream.remove_prefix(at * sizeof(capnp::word));
  if (!stream.empty()) messages.emplace_back(stream);
  return messages;
}

std::vector<std::string> sample_conversations() {
  const std::vector<std::string>& specs = sample_specs();
  std::vector<std::string> all{about_dense_parameters(), about_splits_and_retries(specs[0]),
                               about_checkpoints(specs[1]),
                               about_large_messages_and_readers(specs[2])};
  for (const std::string& spec : specs) {
    all.push_back(about_rows(spec));
    all.push_back(about_alters_and_drafts(spec));
  }
  return all;
}

void mutate_conversation(std::string& stream, Dice& dice) {
  std::vector<std::string> messages = split_messages(stream);
  if (messages.empty() || dice.one_in(30)) return mutate_bytes(stream);
  std::string& message = dice.pick(messages);
  const std::uint64_t choice = dice.below(20);
  if (choice == 0) {
    message.clear();
  } else if (choice == 1) {
    message.swap(dice.pick(messages));
  } else if (choice == 2) {
    message += finish_message(dice.below(messages.size()));
  } else if (choice < 5) {
    static const std::vector<std::string> others = split_messages(join(sample_conversations(), ""));
    std::string added = dice.one_in(2) ? dice.pick(others) : dice.pick(messages);
    failure_of([&] { edit_call(added, [&](auto call) { call.setQuestionId(dice.below(1000)); }); });
    message += added;
  } else if (choice < 8 ||
             failure_of([&] { edit_call(message, [&](auto call) { mutate_call(call, dice); }); })) {
    mutate_words(message, dice);
  }
  stream = join(messages, "");
}

}  // namespace embank::fuzz
