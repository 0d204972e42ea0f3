#include "client/transport/rpc_calls.h"

#include <limits>

#include "core/specs/spec_json.h"
#include "schemas/splitting.h"

namespace embank {
namespace {

template <class Params, class Results>
void post(Exchange& exchange, capnp::Request<Params, Results>& call, const CallContext& context) {
  const auto millis =
      std::chrono::duration_cast<std::chrono::milliseconds>(context.deadline.time_for_node());
  auto to = call.getContext();
  to.getRouting().setNode(context.node_rank.node);
  to.getRouting().setNodes(context.node_rank.nodes);
  to.getRouting().setRelayed(context.is_relayed);
  if (context.author.client != 0) wire::write(to.initAuthor(), context.author);
  to.setEpoch(context.seen.epoch);
  to.setVersion(context.seen.version);
  to.setTimeoutMillis(static_cast<std::uint32_t>(
      std::min<std::int64_t>(millis.count(), std::numeric_limits<std::uint32_t>::max())));
  exchange.post(call);
}

template <class Params, class Results>
capnp::Response<Results> send(Exchange& exchange, capnp::Request<Params, Results>& call,
                              const CallContext& context) {
  post(exchange, call, context);
  return exchange.answer<Results>();
}

// Puts the reply for one slice of a split read into the result for its whole part.
struct Destination {
  void fill(ReadKind kind, const ReadResult& reply, ReadResult& target) const {
    if (kind == ReadKind::contains) return fill(reply.present, 1, target.present);
    std::size_t numbers = target.rows.dim = reply.rows.dim;
    fill(reply.rows.rows, reply.rows.dim, target.rows.rows);
    target.rows.slots.resize(reply.rows.slots.size());
    for (std::size_t i = 0; i < reply.rows.slots.size(); ++i) {
      const Slot& slot = reply.rows.slots[i];
      Slot& joined = target.rows.slots[i];
      joined.name = slot.name;
      joined.width = slot.width;
      fill(slot.values, slot.width, joined.values);
      numbers += slot.width;
    }
    // A follower has no slots.
    const bool rows_alone = kind == ReadKind::retrieve && reply.rows.slots.empty();
    const std::size_t bytes = numbers * sizeof(float);
    const bool fits =
        rows_alone ? bytes > 0 && bytes <= part.bytes_per_id : bytes == part.bytes_per_id;
    KJ_REQUIRE(fits, "the node's rows have the wrong width");
  }

  template <class T>
  void fill(const Array<T>& reply, std::size_t width, Array<T>& target) const {
    const std::size_t total = part.ids.size();
    KJ_REQUIRE(reply.size() == slice.count * width, "the node's reply has the wrong size");
    if (reply.empty()) return;
    // The reply is used in place, unless a small result would keep a large message alive.
    const bool most_of_message =
        was_widened || reply.size_bytes() * 2 >= buffer_of(reply.data(), buffers).size();
    if (target.empty() && slice.count == total && (part.short_lived || most_of_message)) {
      target = reply;
      return;
    }
    if (target.empty()) target = Array<T>::uninitialized(total * width);
    KJ_REQUIRE(target.size() == total * width, "the node's replies disagree");
    std::copy(reply.begin(), reply.end(), target.begin() + slice.first * width);
  }

  const ReadPart& part;
  const ReadSlice& slice;
  const MessageBuffers& buffers;
  bool was_widened;  // If so, the rows are a float32 copy, and lie in no message.
};

template <class Params>
void post_change(Exchange& exchange, capnp::Request<Params, schema::ChangeReply>& call,
                 const Change& change, const CallContext& context) {
  wire::write(call.initChange(), change.id);
  if (change.portion != Portion::whole) wire::write(call.getContext().getRouting(), change);
  post(exchange, call, context);
}

ChangeReply answer_to_change(Exchange& exchange) {
  const auto results = exchange.answer<schema::ChangeReply>();
  ChangeReply reply{wire::read(results.getStatus()), results.getVersion(), results.getApplied()};
  if (results.hasTable()) reply.table = std::make_shared<TableInfo>(wire::read(results.getTable()));
  reply.ticket = wire::read(results.getTicket());
  return reply;
}

template <class Call>
void write_parts(Exchange& exchange, Call& call, const MessageParts& parts, DType type) {
  if constexpr (requires { call.initTables(0); }) {
    auto tables = call.initTables(parts.tables.size());
    if (type == DType::float32) wire::write_all(tables, parts.tables);
    for (unsigned i = 0; type != DType::float32 && i < tables.size(); ++i) {
      exchange.keep(wire::write_narrow(tables[i], parts.tables[i], type).owner());
    }
  }
  if constexpr (requires { call.initDense(0); }) {
    wire::write_all(call.initDense(parts.dense.size()), parts.dense);
  }
}

// `call` carries the last message's parts. Any others go ahead of it.
template <class Call>
void post_with_parts(Exchange& exchange, Call& call, const Change& change,
                     const CallContext& context, DType sent_as = DType::float32) {
  const std::vector<MessageParts> messages =
      split_parts(change.tables(), change.dense(), schema::MAX_PAYLOAD_BYTES);
  if (messages.size() > 1) {
    auto begin = exchange.store().beginSplitRequest();
    begin.setBytes(payload_bytes(change));
    wire::read(exchange.send(begin).getStatus());
    for (std::size_t i = 0; i + 1 < messages.size(); ++i) {
      auto add = exchange.store().addPartsRequest();
      write_parts(exchange, add, messages[i], sent_as);
      wire::read(exchange.send(add).getStatus());
    }
    call.setSplit(true);
  }
  write_parts(exchange, call, messages.back(), sent_as);
  post_change(exchange, call, change, context);
}

void send_extra(Exchange& exchange, const Extra& extra) {
  constexpr std::size_t kMostBytes = std::size_t{8} << 20;
  for (const auto& [name, bytes] : extra) {
    for (std::size_t first = 0; first == 0 || first < bytes.size(); first += kMostBytes) {
      auto add = exchange.store().addExtraRequest();
      add.setName(wire::text(name));
      add.setBytes({reinterpret_cast<const kj::byte*>(bytes.data()) + first,
                    std::min(kMostBytes, bytes.size() - first)});
      wire::read(exchange.send(add).getStatus());
    }
  }
}

template <class Params>
JobReply send_job(Exchange& exchange, capnp::Request<Params, schema::JobReply>& call,
                  const JobRequest& request, const CallContext& context) {
  call.setJob(request.job);
  if constexpr (requires { call.getUntil(); }) {
    call.setUntil(static_cast<schema::JobState>(request.until));
  }
  const auto reply = send(exchange, call, context);
  return {wire::read(reply.getStatus()), static_cast<JobState>(reply.getState()),
          reply.getProgress(), wire::read(reply.getCheckpoint())};
}

void append(std::vector<Tensor>& tensors, const DensePart& part) {
  if (part.offset == 0) {
    const auto size = element_count(part.name, part.shape);
    tensors.push_back({part.name, part.shape, Array<float>::uninitialized(size)});
  }
  KJ_REQUIRE(!tensors.empty() && part.offset <= tensors.back().values.size() &&
                 part.values.size() <= tensors.back().values.size() - part.offset,
             "the node's dense parts do not fit together");
  std::copy(part.values.begin(), part.values.end(), tensors.back().values.begin() + part.offset);
}

Welcome perform(Exchange& exchange, const Hello& request, const CallContext& context) {
  auto call = exchange.store().helloRequest();
  call.setLayoutOnly(request.layout_only);
  const auto reply = send(exchange, call, context);
  return {wire::read(reply.getStatus()), reply.getClient(), wire::read(reply.getSettings())};
}

Description perform(Exchange& exchange, const Describe& request, const CallContext& context) {
  auto call = exchange.store().describeRequest();
  auto names = call.initTables(request.tables.size());
  for (unsigned i = 0; i < names.size(); ++i) names.set(i, wire::text(request.tables[i]));
  call.setEverything(request.everything);
  call.setUsage(request.usage);
  call.setActivity(request.activity);

  const auto reply = send(exchange, call, context);
  Description description{.stamp = wire::read(reply.getStatus()),
                          .settings = wire::read(reply.getSettings()),
                          .tables = wire::read_all(reply.getTables()),
                          .dense_steps = reply.getDenseSteps(),
                          .waiting_pushes = reply.getWaitingPushes()};
  description.drafts = wire::read_all(reply.getDrafts());
  description.nodes = wire::read_all(reply.getNodes());
  description.activity = wire::read_all(reply.getActivity());
  if (reply.hasStorage()) description.storage = wire::read(reply.getStorage());
  description.memory = wire::read(reply.getMemory());
  if (reply.hasFollower()) description.follower = wire::read(reply.getFollower());
  description.is_read_only = reply.getReadOnly();
  description.problem = wire::read(reply.getProblem());
  for (const DensePart& part : wire::read_all(reply.getDense(), exchange.buffers())) {
    description.dense.push_back({part.name, part.shape});
  }
  return description;
}

// `slices` is one of the read's `messages`.
void post_piece(Exchange& exchange, const Read& request,
                const std::vector<std::vector<ReadSlice>>& messages,
                const std::vector<ReadSlice>& slices, const CallContext& context) {
  auto call = request.kind == ReadKind::pull       ? exchange.store().pullRequest()
              : request.kind == ReadKind::retrieve ? exchange.store().retrieveRequest()
                                                   : exchange.store().containsRequest();
  call.setMinVersion(request.min_version);
  call.setMore(&slices != &messages.back());
  call.setContinues(&slices != &messages.front());
  call.setRowsType(static_cast<schema::NumberType>(request.sent_as));
  auto parts = call.initTables(slices.size());
  for (unsigned i = 0; i < parts.size(); ++i) {
    const ReadPart& part = request.parts[slices[i].part];
    wire::write(parts[i], ReadPart{part.table, part.ids.slice(slices[i].first, slices[i].count)});
  }
  post(exchange, call, context);
}

ReadReply perform(Exchange& exchange, const Read& request, const CallContext& context) {
  ReadReply result;
  for (const ReadPart& part : request.parts) result.parts.push_back({{.rows = part.out}});
  std::optional<Version> oldest;
  std::optional<CallContext> continued;
  const auto messages = split_read(request, schema::MAX_PAYLOAD_BYTES);
  for (const auto& slices : messages) {
    const auto ask = [&] {
      if (!exchange.has_unanswered())
        post_piece(exchange, request, messages, slices, continued ? *continued : context);
      return exchange.answer<schema::ReadReply>();
    };
    auto reply = ask();
    // To start over would waste what the node has sent, just when it is short of room.
    for (auto pause = std::chrono::milliseconds(1);
         continued && reply.getStatus().getError() == schema::ErrorKind::BUSY &&
         exchange.pause(pause);
         pause = std::min(2 * pause, std::chrono::milliseconds(16))) {
      reply = ask();
    }
    result.stamp = wire::read(reply.getStatus());
    // So that a rollback between two messages is noticed.
    if (&slices != &messages.back()) {
      continued.emplace(context).seen = result.stamp;
      // The node gathers the next message's rows while these are put in their place.
      post_piece(exchange, request, messages, *(&slices + 1), *continued);
      exchange.start_sending();
    }
    result.oldest_version = oldest.emplace(oldest.value_or(result.stamp.version));
    const std::vector<ReadResult> results = wire::read_all(reply.getTables(), exchange.buffers());
    KJ_REQUIRE(results.size() == slices.size(), "the node's reply has the wrong parts");
    for (std::size_t i = 0; i < slices.size(); ++i) {
      const std::size_t part = slices[i].part;
      Destination{request.parts[part], slices[i], exchange.buffers(),
                  request.sent_as != DType::float32}
          .fill(request.kind, results[i], result.parts[part]);
    }
  }
  return result;
}

ScanReply perform(Exchange& exchange, const Scan& request, const CallContext& context) {
  auto call = exchange.store().scanRequest();
  call.setTable(wire::text(request.table.name));
  call.setTableId(request.table.id);
  call.setShard(request.shard);
  call.setCursor(request.cursor);

  const auto reply = send(exchange, call, context);
  ScanReply result{wire::read(reply.getStatus()),
                   wire::read(reply.getRows(), exchange.buffers()).rows, reply.getCursor()};
  const Rows& rows = result.rows;
  bool fits = rows.rows.size() == rows.ids.size() * rows.dim;
  for (const Slot& slot : rows.slots)
    fits = fits && slot.values.size() == rows.ids.size() * slot.width;
  KJ_REQUIRE(fits, "the node's reply has the wrong size");
  return result;
}

DenseReply perform(Exchange& exchange, const ReadDense& request, const CallContext& context) {
  auto call = exchange.store().pullDenseRequest();
  call.setSince(wire::or_minus_one(request.since));
  call.setMinVersion(request.min_version);

  auto reply = send(exchange, call, context);
  DenseReply result{wire::read(reply.getStatus()), reply.getChanged()};
  while (true) {
    for (const DensePart& part : wire::read_all(reply.getDense(), exchange.buffers())) {
      append(result.tensors, part);
    }
    if (!reply.getMore()) return result;
    auto more = exchange.store().moreDenseRequest();
    reply = exchange.send(more);
    wire::read(reply.getStatus());
  }
}

void post(Exchange& exchange, const Change& request, const CallContext& context) {
  if (const auto* const push = request.as<PushGradients>()) {
    auto call = exchange.store().pushRequest();
    wire::write(call.initDenseStep(), push->dense_step);
    call.setRank(wire::or_minus_one(push->rank));
    if (push->round) wire::write(call.initRound(), *push->round);
    return post_with_parts(exchange, call, request, context, push->sent_as);
  }
  if (const auto* const assign = request.as<AssignRows>()) {
    auto call = exchange.store().assignRequest();
    call.setSteps(wire::or_minus_one(assign->steps));
    call.setDigest(assign->digest);
    return post_with_parts(exchange, call, request, context);
  }
  if (request.as<RemoveRows>() != nullptr) {
    auto call = exchange.store().removeRequest();
    return post_with_parts(exchange, call, request, context);
  }
  if (const auto* const create = request.as<CreateTable>()) {
    const auto post_spec = [&](auto call) {
      call.setTable(wire::text(create->spec.name));
      call.setSpec(wire::text(create->stated.empty() ? to_text(create->spec) : create->stated));
      post_change(exchange, call, request, context);
    };
    return create->is_draft ? post_spec(exchange.store().createDraftRequest())
                            : post_spec(exchange.store().createTableRequest());
  }
  if (const auto* const alter = request.as<AlterTable>()) {
    auto call = exchange.store().alterTableRequest();
    call.setTable(wire::text(alter->name));
    call.setOptions(wire::text(alter->options));
    return post_change(exchange, call, request, context);
  }
  if (const auto* const rename = request.as<RenameTable>()) {
    auto call = exchange.store().renameTableRequest();
    call.setTable(wire::text(rename->name));
    call.setNewName(wire::text(rename->new_name));
    return post_change(exchange, call, request, context);
  }
  if (const auto* const publish = request.as<PublishDrafts>()) {
    auto call = exchange.store().publishDraftsRequest();
    wire::write_all(call.initDrafts(publish->drafts.size()), publish->drafts);
    return post_change(exchange, call, request, context);
  }
  if (const auto* const drop = request.as<DropTable>()) {
    auto call = exchange.store().dropTableRequest();
    call.setTable(wire::text(drop->name));
    call.setDraftId(drop->draft);
    return post_change(exchange, call, request, context);
  }
  if (const auto* const init = request.as<InitDense>()) {
    auto call = exchange.store().initDenseRequest();
    call.setOptimizer(wire::text(to_text(init->optimizer)));
    call.setMinVersion(init->min_version);
    return post_with_parts(exchange, call, request, context);
  }
  auto call = exchange.store().assignDenseRequest();
  return post_with_parts(exchange, call, request, context);
}

ChangeReply perform(Exchange& exchange, const Change& request, const CallContext& context) {
  if (!exchange.has_unanswered()) post(exchange, request, context);
  ChangeReply reply = answer_to_change(exchange);
  KJ_REQUIRE(reply.table != nullptr || request.as<CreateTable>() == nullptr,
             "the node's reply has no table");
  return reply;
}

ChangeReply perform(Exchange& exchange, const Resolve& request, const CallContext& context) {
  auto call = exchange.store().resolveRequest();
  post_change(exchange, call, {.id = request.id}, context);
  return answer_to_change(exchange);
}

JobReply perform(Exchange& exchange, const JobRequest& request, const CallContext& context) {
  if (request.kind == JobRequest::Kind::checkpoint) {
    send_extra(exchange, request.extra);
    auto call = exchange.store().checkpointRequest();
    call.setFull(request.full);
    if (request.tag) call.setTag(wire::text(*request.tag));
    call.setPurpose(static_cast<schema::CheckpointPurpose>(request.purpose));
    wire::write_all(call.initSavedTables(request.saved_tables.size()), request.saved_tables);
    return send_job(exchange, call, request, context);
  }
  if (request.kind == JobRequest::Kind::untag) {
    auto call = exchange.store().untagRequest();
    call.setTag(wire::text(request.tag.value()));
    return send_job(exchange, call, request, context);
  }
  if (request.kind == JobRequest::Kind::restore) {
    auto call = exchange.store().restoreRequest();
    wire::write(call.initTarget(), request.which);
    wire::write(call.initOptions(), request.restore);
    return send_job(exchange, call, request, context);
  }
  auto call = exchange.store().awaitJobRequest();
  return send_job(exchange, call, request, context);
}

CheckpointList perform(Exchange& exchange, const ListCheckpoints& request,
                       const CallContext& context) {
  auto call = exchange.store().checkpointsRequest();
  if (request.only) wire::write(call.initOnly(), *request.only);
  call.setAbandoned(static_cast<schema::Abandoned>(request.abandoned));
  const auto reply = send(exchange, call, context);
  return {wire::read(reply.getStatus()), wire::read_all(reply.getCheckpoints())};
}

CheckpointBytes perform(Exchange& exchange, const ReadCheckpoint& request,
                        const CallContext& context) {
  auto call = exchange.store().readCheckpointRequest();
  call.setDirectory(wire::text(request.directory));
  call.setFile(wire::text(request.file));
  call.setOffset(request.offset);
  call.setSize(request.size);
  const auto reply = send(exchange, call, context);
  const Stamp stamp = wire::read(reply.getStatus());
  const auto bytes = reply.getBytes();
  return {stamp, reply.getFileSize(),
          Array<const std::byte>::copy_of(std::as_bytes(std::span(bytes.begin(), bytes.size())))};
}

}  // namespace

bool takes_one_message(AnyRequest request) {
  if (const auto* const read = std::get_if<const Read*>(&request)) {
    return split_read(**read, schema::MAX_PAYLOAD_BYTES).size() == 1;
  }
  const auto* const change = std::get_if<const Change*>(&request);
  return change != nullptr &&
         split_parts((*change)->tables(), (*change)->dense(), schema::MAX_PAYLOAD_BYTES).size() ==
             1;
}

void post_any(Exchange& exchange, AnyRequest request, const CallContext& context) {
  const auto* const read = std::get_if<const Read*>(&request);
  if (read == nullptr) return post(exchange, *std::get<const Change*>(request), context);
  const auto messages = split_read(**read, schema::MAX_PAYLOAD_BYTES);
  post_piece(exchange, **read, messages, messages.front(), context);
}

AnyReply perform_any(Exchange& exchange, AnyRequest request, const CallContext& context) {
  return std::visit([&](auto* one) -> AnyReply { return perform(exchange, *one, context); },
                    request);
}

}  // namespace embank
