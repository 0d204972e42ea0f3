#include "node/rpc/rpc_service.h"

#include <kj/debug.h>

#include <deque>
#include <set>

#include "core/model/spec_json.h"
#include "core/model/spec_rules.h"
#include "node/rpc/call_scope.h"
#include "node/rpc/gathered.h"
#include "node/rpc/method_rights.h"

namespace embank {
namespace {

// Submits a call, and resolves on this thread when it is done. Dropping the promise abandons it.
// `visit` is null for a call that holds no memory.
template <class Submit>
kj::Promise<void> run_call(Backend& backend, const std::shared_ptr<CallState>& state,
                           const std::shared_ptr<CallScope>& scope, Submit submit) {
  struct Handover {
    std::mutex mutex;
    std::atomic<bool> done = false;
    kj::Own<kj::CrossThreadPromiseFulfiller<void>> waiter;
  };
  const auto handover = std::make_shared<Handover>();
  state->on_done = [handover] {
    const std::lock_guard lock(handover->mutex);
    handover->done = true;
    if (handover->waiter.get() != nullptr) handover->waiter->fulfill();
  };
  submit();

  // A small call is done already, and needs no wake-up from another thread.
  const std::lock_guard lock(handover->mutex);
  if (handover->done) return kj::READY_NOW;
  auto pair = kj::newPromiseAndCrossThreadFulfiller<void>();
  handover->waiter = kj::mv(pair.fulfiller);
  return pair.promise.attach(kj::defer([&backend, state, scope, handover] {
    if (handover->done) return;
    backend.abandon(*state);
    if (scope) scope->orphan({handover, &handover->done});
  }));
}

void check_fit(const Read& read, const ReadReply& reply) {
  for (std::size_t i = 0; i < read.parts.size(); ++i) {
    check_sendable(read.parts[i].table.name, "row", read.parts[i].ids, reply.parts.at(i).rows.rows,
                   read.sent_as);
  }
}

// Whether its client does its own routing, as the client library does.
template <class Request>
bool is_of_library(const Call<Request>& call) {
  if constexpr (std::is_same_v<Request, Hello>) {
    if (call.request.layout_only) return true;
  }
  return call.node_rank.nodes != 0;
}

// A table that is named many times would make a small request a huge reply.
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

class RpcService final : public schema::Store::Server {
 public:
  RpcService(NodeParts node, std::weak_ptr<ClientConnection> link)
      : backend_(node.backend),
        settings_(node.settings),
        relay_(node.relay),
        server_context_(link.lock()->server_context()),
        link_(std::move(link)) {}

  // No handler runs without the rights for it.
  DispatchCallResult dispatchCall(
      std::uint64_t interface, std::uint16_t method,
      capnp::CallContext<capnp::AnyPointer, capnp::AnyPointer> context) override {
    const std::shared_ptr<ClientConnection> client = link();
    if (client->rights() >= rights_needed(method))
      return Server::dispatchCall(interface, method, context);
    // Every reply starts with its status, and this one has nothing else.
    constexpr capnp::MessageSize kRefusalSize{32, 0};
    auto results = context.getResults(kRefusalSize).initAs<schema::Store::AddPartsResults>();
    refuse(results.initStatus(),
           client->rights() == Rights::none ? client->refusal() : read_only_error(method));
    return {kj::READY_NOW, false};
  }

 protected:
  kj::Promise<void> login(LoginContext context) override {
    link()->log_in(wire::read(context.getParams().getToken()));
    return tell_rights(context.getResults());
  }

  kj::Promise<void> greet(GreetContext context) override {
    const std::shared_ptr<ClientConnection> client = link();
    auto results = context.getResults();
    if (client->is_refused()) {
      refuse(results.initStatus(), client->refusal());
      return kj::READY_NOW;
    }
    results.setConnection(client->id());
    if (!server_context_.tokens.write.empty()) {
      results.setChallenge({client->challenge().data(), client->challenge().size()});
    }
    return kj::READY_NOW;
  }

  kj::Promise<void> prove(ProveContext context) override {
    const capnp::Data::Reader proof = context.getParams().getProof();
    link()->prove({proof.begin(), proof.size()}, context.getParams().getTls());
    return tell_rights(context.getResults());
  }

  kj::Promise<void> inspect(InspectContext context) override {
    const auto found = server_context_.links.find(context.getParams().getConnection());
    auto results = context.getResults();
    if (found == server_context_.links.end()) return kj::READY_NOW;
    results.setOpen(true);
    results.setBytesReceived(found->second->bytes_received());
    results.setHeldBack(found->second->is_held_back());
    return kj::READY_NOW;
  }

  kj::Promise<void> hello(HelloContext context) override {
    // A real client id would push another client out of the lead's records.
    if (is_reader() && (settings_.cluster.is_single() || !context.getParams().getLayoutOnly())) {
      return serve<Describe>(
          context, [](auto) { return Describe(); },
          [](auto results, const Description& description) {
            results.setClient(1);
            wire::write(results.initSettings(), description.settings);
          });
    }
    return serve<Hello>(
        context, [](auto params) { return Hello{params.getLayoutOnly()}; },
        [](auto results, const Welcome& welcome) {
          results.setClient(welcome.client);
          wire::write(results.initSettings(), welcome.settings);
        });
  }

  kj::Promise<void> describe(DescribeContext context) override {
    return serve<Describe>(
        context,
        [](auto params) {
          Describe request{wire::read_all(params.getTables()), params.getEverything(),
                           params.getUsage()};
          check_repeats(request);
          return request;
        },
        [](auto results, const Description& description) {
          wire::write(results.initSettings(), description.settings);
          wire::write_all(results.initTables(description.tables.size()), description.tables);
          auto dense = results.initDense(description.dense.size());
          for (unsigned i = 0; i < dense.size(); ++i) {
            wire::write(dense[i], DensePart{description.dense[i].name, description.dense[i].shape});
          }
          results.setDenseSteps(description.dense_steps);
          results.setWaitingPushes(description.waiting_pushes);
          wire::write_all(results.initNodes(description.nodes.size()), description.nodes);
          if (description.storage) wire::write(results.initStorage(), *description.storage);
          wire::write(results.initMemory(), description.memory);
          if (description.follower) wire::write(results.initFollower(), *description.follower);
          if (!description.problem.empty()) results.setProblem(wire::text(description.problem));
        });
  }

  kj::Promise<void> pull(PullContext context) override { return read(context, ReadKind::pull); }
  kj::Promise<void> retrieve(RetrieveContext context) override {
    return read(context, ReadKind::retrieve);
  }
  kj::Promise<void> contains(ContainsContext context) override {
    return read(context, ReadKind::contains);
  }

  kj::Promise<void> scan(ScanContext context) override {
    return serve<Scan>(
        context,
        [](auto params) {
          return Scan{{wire::read(params.getTable()), params.getTableId()},
                      params.getShard(),
                      params.getCursor()};
        },
        [this](auto results, const ScanReply& reply) {
          wire::write(results.initRows(), reply.rows);
          results.setCursor(reply.cursor);
          keep_until_sent(reply);
        });
  }

  kj::Promise<void> pullDense(PullDenseContext context) override {
    return serve<ReadDense>(
        context,
        [](auto params) {
          return ReadDense{wire::unless_negative(params.getSince()), params.getMinVersion()};
        },
        [this](auto results, const DenseReply& reply) {
          if (!reply.changed) return;
          std::vector<DensePart> parts;
          parts.reserve(reply.tensors.size());
          for (const Tensor& tensor : reply.tensors) {
            parts.push_back({tensor.name, tensor.shape, 0, tensor.values});
          }
          const auto messages = split_parts({}, parts, schema::MAX_PAYLOAD_BYTES);
          unsent_dense_.assign(messages.begin(), messages.end());
          dense_stamp_ = reply.stamp;
          dense_charge_ = link()->charge(payload_bytes({}, parts), ClientConnection::Use::gathered);
          send_dense(results);
        });
  }

  kj::Promise<void> moreDense(MoreDenseContext context) override {
    return answer_now(context, dense_stamp_, [&] {
      if (unsent_dense_.empty()) throw invalid_argument("there is no more: call pullDense first");
      send_dense(context.getResults());
    });
  }

  kj::Promise<void> createTable(CreateTableContext context) override {
    if (is_reader()) return find_table(context);
    return change(context, [](auto params) {
      return CreateTable{parse_spec(wire::read(params.getTable()), wire::read(params.getSpec()))};
    });
  }

  kj::Promise<void> dropTable(DropTableContext context) override {
    return change(context, [](auto params) { return DropTable{wire::read(params.getTable())}; });
  }

  kj::Promise<void> push(PushContext context) override {
    return change(context, [](auto params) {
      PushGradients push{.dense_step = wire::read(params.getDenseStep())};
      const std::int64_t rank = std::min<std::int64_t>(params.getRank(), UINT32_MAX);
      if (rank >= 0) push.rank = static_cast<std::uint32_t>(rank);
      return push;
    });
  }

  kj::Promise<void> assign(AssignContext context) override {
    return change(context, [](auto params) {
      return AssignRows{.steps = wire::unless_negative(params.getSteps())};
    });
  }

  kj::Promise<void> remove(RemoveContext context) override {
    return change(context, [](auto) { return RemoveRows(); });
  }

  kj::Promise<void> initDense(InitDenseContext context) override {
    return change(context, [](auto params) {
      InitDense init{.min_version = params.getMinVersion()};
      const std::string optimizer = wire::read(params.getOptimizer());
      if (!optimizer.empty()) init.optimizer = parse_optimizer(optimizer);
      return init;
    });
  }

  kj::Promise<void> assignDense(AssignDenseContext context) override {
    return change(context, [](auto) { return AssignDense(); });
  }

  kj::Promise<void> beginSplit(BeginSplitContext context) override {
    return answer_now(context, {},
                      [&] { split_.begin(context.getParams().getBytes(), settings_); });
  }

  kj::Promise<void> addParts(AddPartsContext context) override {
    return answer_now(context, {},
                      [&] { split_.add(*link(), [&] { return parts_of(context.getParams()); }); });
  }

  kj::Promise<void> resolve(ResolveContext context) override {
    return serve<Resolve>(
        context, [](auto params) { return Resolve{wire::read(params.getChange())}; },
        write_outcome);
  }

  kj::Promise<void> checkpoint(CheckpointContext context) override {
    return job(context, JobRequest::Kind::checkpoint, [this](auto params, JobRequest& request) {
      request.full = params.getFull();
      request.extra = extra_.take();
    });
  }

  kj::Promise<void> restore(RestoreContext context) override {
    return job(context, JobRequest::Kind::restore, [](auto params, JobRequest& request) {
      request.which = wire::read(params.getTarget());
    });
  }

  kj::Promise<void> awaitJob(AwaitJobContext context) override {
    return job(context, JobRequest::Kind::await, [](auto, JobRequest&) {});
  }

  kj::Promise<void> addExtra(AddExtraContext context) override {
    return answer_now(context, {}, [&] {
      const auto data = context.getParams().getBytes();
      extra_.add(*link(), wire::read(context.getParams().getName()),
                 std::as_bytes(std::span(data.begin(), data.size())), settings_);
    });
  }

  kj::Promise<void> checkpoints(CheckpointsContext context) override {
    return serve<ListCheckpoints>(
        context,
        [](auto params) {
          ListCheckpoints request;
          if (params.hasOnly()) request.only = wire::read(params.getOnly());
          return request;
        },
        [](auto results, const CheckpointList& list) {
          wire::write_all(results.initCheckpoints(list.checkpoints.size()), list.checkpoints);
        });
  }

  kj::Promise<void> readCheckpoint(ReadCheckpointContext context) override {
    return serve<ReadCheckpoint>(
        context,
        [](auto params) {
          return ReadCheckpoint{wire::read(params.getDirectory()), wire::read(params.getFile()),
                                params.getOffset(), params.getSize()};
        },
        [](auto results, const CheckpointBytes& read) {
          results.setFileSize(read.file_size);
          results.setBytes(
              {reinterpret_cast<const kj::byte*>(read.bytes.data()), read.bytes.size()});
        });
  }

 private:
  template <class Context, class DecodeOptions>
  kj::Promise<void> job(Context context, JobRequest::Kind kind, DecodeOptions decode_options) {
    return serve<JobRequest>(
        context,
        [&](auto params) {
          JobRequest request{kind, params.getJob()};
          if constexpr (requires { params.getUntil(); }) {
            request.until =
                static_cast<JobState>(std::min(params.getUntil(), schema::JobState::DONE));
          }
          decode_options(params, request);
          return request;
        },
        [](auto results, const JobReply& reply) {
          results.setState(static_cast<schema::JobState>(reply.state));
          results.setProgress(reply.progress);
          wire::write(results.initCheckpoint(), reply.checkpoint);
        });
  }

  bool is_reader() const { return link()->rights() == Rights::read; }

  template <class Results>
  kj::Promise<void> tell_rights(Results results) const {
    if (link()->rights() == Rights::none) refuse(results.initStatus(), link()->refusal());
    results.setReadOnly(is_reader());
    return kj::READY_NOW;
  }

  void refuse(schema::Status::Builder status, const Error& refusal) const {
    const std::shared_ptr<ClientConnection> client = link();
    wire::write(status, {}, refusal);
    if (refusal.kind() != ErrorKind::unauthorized) return;
    server_context_.note(Traffic::unauthorized,
                         concat("refused ", client->who(), ": ", refusal.what()));
  }

  // So that a model's layers can be built with the read-only token.
  kj::Promise<void> find_table(CreateTableContext context) {
    const auto wanted = std::make_shared<TableSpec>();
    return serve<Describe>(
               context,
               [&](auto params) {
                 *wanted = normalized(
                     parse_spec(wire::read(params.getTable()), wire::read(params.getSpec())));
                 return Describe{{wanted->name}};
               },
               [wanted](auto results, const Description& found) {
                 const auto conflict =
                     failure_of([&] { check_same_table(found.tables.at(0).spec, *wanted); });
                 if (conflict) return wire::write(results.initStatus(), found.stamp, conflict);
                 results.setVersion(found.stamp.version);
                 wire::write(results.initTable(), found.tables.at(0));
               })
        .then([this, context, wanted]() mutable {
          auto status = context.getResults().getStatus();
          if (status.getError() == schema::ErrorKind::NOT_FOUND)
            refuse(status, read_only_error("creating table " + quote(wanted->name)));
        });
  }

  // decode(params) makes the request. encode(results, reply) runs only if it succeeds.
  template <class Request, class Context, class Decode, class Encode>
  kj::Promise<void> serve(Context context, Decode decode, Encode encode) {
    const Clock::time_point start = Clock::now();
    const auto call = std::make_shared<Call<Request>>();
    const auto params = context.getParams();
    const schema::Context::Reader header = params.getContext();
    call->seen = {header.getEpoch(), header.getVersion()};
    call->node_rank = {header.getRouting().getNode(), header.getRouting().getNodes()};
    call->deadline =
        start - link()->last_message_delay() + std::chrono::milliseconds(header.getTimeoutMillis());
    message_bytes_ = link()->last_message_bytes();
    std::optional<Error> malformed;
    try {
      call->request = decode(params);
    } catch (const Error& error) {
      malformed = error;
    }
    const bool is_relayed = relay_ != nullptr && !is_of_library(*call);
    const auto scope = std::make_shared<CallScope>(server_context_, call->request, start,
                                                   message_bytes_, is_relayed);
    if (malformed) return turn_away(context, *scope, *malformed);
    context.releaseParams();
    context.allowCancellation();
    if constexpr (std::is_same_v<Request, Read> || std::is_same_v<Request, ReadDense>) {
      if (!is_relayed && call->request.min_version > server_context_.version) {
        // Its reply takes no room while it waits, or it would stand in the way of what it waits
        // for.
        const auto busy = failure_of([&] { scope->admit(*link(), call->request, {}, settings_); });
        if (busy) return turn_away(context, *scope, *busy);
        return await_version(*call, call->request.min_version).then([=, this, split = split_read_] {
          return run(context, call, encode, scope, split);
        });
      }
    }
    return run(context, call, encode, scope, split_read_);
  }

  template <class Context>
  kj::Promise<void> turn_away(Context context, CallScope& scope, const Error& error) {
    wire::write(context.getResults().initStatus(), {}, error);
    scope.end(*link(), error);
    return kj::READY_NOW;
  }

  // However that ends, the call that follows will tell.
  kj::Promise<void> await_version(const CallState& like, Version version) {
    const auto wait = std::make_shared<Call<Read>>();
    wait->seen = like.seen;
    wait->node_rank = like.node_rank;
    wait->deadline = like.deadline;
    wait->request.min_version = version;
    return run_call(backend_, wait, nullptr, [&] { backend_.submit(wait); });
  }

  template <class Context, class Request, class Encode>
  kj::Promise<void> run(Context context, const CallPtr<Request>& call, Encode encode,
                        const std::shared_ptr<CallScope>& scope,
                        const std::shared_ptr<SplitRead>& split) {
    const auto busy = failure_of(
        [&] { scope->admit(*link(), call->request, backend_.reply_sizes(), settings_); });
    if (busy) return turn_away(context, *scope, *busy);
    const auto submit = [&] {
      if (scope->is_relayed()) return relay_->submit(call, order_);
      if constexpr (std::is_same_v<Request, Read>) {
        if (split) return backend_.submit_piece(call, split);
      }
      backend_.submit(call);
    };
    return run_call(backend_, call, scope, submit)
        .then([this, context, call, encode, scope]() mutable {
          // The default is a first segment of 8 KiB, which is zeroed.
          constexpr capnp::MessageSize kOutcomeSize{32, 0};
          auto results = std::is_same_v<Request, Change> ? context.getResults(kOutcomeSize)
                                                         : context.getResults();
          const std::optional<Error> error = this->final_error(*call);
          wire::write(results.initStatus(), call->reply.stamp, error);
          if (!error) server_context_.version = call->reply.stamp.version;
          if constexpr (std::is_same_v<Request, Read>) {
            if (!error) encode(results, call->reply, call->request.sent_as);
          } else {
            if (!error) encode(results, call->reply);
          }
          if constexpr (std::is_same_v<Request, Change>) {
            scope->end(*link(), error, call->reply);
          } else {
            scope->end(*link(), error);
          }
        });
  }

  template <class Request>
  std::optional<Error> final_error(const Call<Request>& call) {
    std::optional<Error> error = call.error();
    // The client library sends a call again after `busy`, and so waits for the node to come back.
    if (server_context_.is_stopping && error && error->kind() == ErrorKind::unavailable &&
        is_of_library(call)) {
      error = Error(ErrorKind::busy, error->what());
    }
    if constexpr (std::is_same_v<Request, Read>) {
      if (!error) error = failure_of([&] { check_fit(call.request, call.reply); });
      if (error) split_read_ = nullptr;  // No more of it will come.
    }
    return error;
  }

  // For calls that concern only this connection.
  template <class Context, class Work>
  kj::Promise<void> answer_now(Context& context, Stamp stamp, Work work) {
    const std::optional<Error> error = failure_of(work);
    wire::write(context.getResults().initStatus(), stamp, error);
    return kj::READY_NOW;
  }

  kj::Promise<void> read(PullContext context, ReadKind kind) {
    const bool more = context.getParams().getMore();
    if (!context.getParams().getContinues()) {
      split_read_ = more ? std::make_shared<SplitRead>() : nullptr;
    }
    return serve<Read>(
        context,
        [&](schema::ReadRequest::Reader params) {
          Read request{kind, {}, params.getMinVersion(), schema::MAX_PAYLOAD_BYTES};
          request.sent_as = wire::read(params.getRowsType());
          for (TablePart& part : wire::read_all(params.getTables(), link()->buffers())) {
            request.parts.push_back({std::move(part.table), std::move(part.ids)});
          }
          return request;
        },
        [this, ends = more ? nullptr : split_read_.get()](auto results, const ReadReply& reply,
                                                          DType type) {
          // Only now, because a piece that is told `busy` comes again.
          if (split_read_.get() == ends) split_read_ = nullptr;
          auto parts = results.initTables(reply.parts.size());
          if (type == DType::float32) wire::write_all(parts, reply.parts);
          for (unsigned i = 0; type != DType::float32 && i < parts.size(); ++i) {
            keep_until_sent(wire::write_narrow(parts[i], reply.parts[i], type));
          }
          if (std::any_of(reply.parts.begin(), reply.parts.end(), wire::is_lent)) {
            keep_until_sent(reply);
          }
        });
  }

  template <class Context, class DecodeOperation>
  kj::Promise<void> change(Context context, DecodeOperation decode_operation) {
    return serve<Change>(
        context,
        [&](auto params) {
          Change change{.id = wire::read(params.getChange())};
          MessageParts parts;
          if constexpr (requires { params.getSplit(); }) {
            parts = params.getSplit() ? finish_split(params) : parts_of(params);
          }
          wire::read(params.getContext().getRouting(), change);
          change.operation = decode_operation(params);
          change.set_parts(std::move(parts.tables), std::move(parts.dense));
          return change;
        },
        write_outcome);
  }

  static void write_outcome(schema::ChangeReply::Builder results, const ChangeReply& reply) {
    results.setApplied(reply.applied);
    results.setVersion(reply.version);
    if (reply.ticket.number != 0) wire::write(results.initTicket(), reply.ticket);
    if (reply.table) wire::write(results.initTable(), *reply.table);
  }

  template <class Params>
  MessageParts parts_of(Params params) {
    MessageParts parts;
    if constexpr (requires { params.getTables(); }) {
      parts.tables = wire::read_all(params.getTables(), link()->buffers());
    }
    if constexpr (requires { params.getDense(); }) {
      parts.dense = wire::read_all(params.getDense(), link()->buffers());
    }
    return parts;
  }

  template <class Params>
  MessageParts finish_split(Params params) {
    SplitChange::Whole whole = split_.finish(*link(), [&] { return parts_of(params); });
    message_bytes_ = whole.message_bytes;
    return std::move(whole.parts);
  }

  void send_dense(schema::DenseReply::Builder results) {
    const std::vector<DensePart> parts = std::move(unsent_dense_.front().dense);
    unsent_dense_.pop_front();
    results.setChanged(true);
    results.setMore(!unsent_dense_.empty());
    if (unsent_dense_.empty()) dense_charge_ = nullptr;
    wire::write_all(results.initDense(parts.size()), parts);
    keep_until_sent(parts);
  }

  // Copies of arrays share their memory.
  template <class Arrays>
  void keep_until_sent(const Arrays& arrays) {
    link()->keep_until_sent(std::make_shared<Arrays>(arrays));
  }

  std::shared_ptr<ClientConnection> link() const {
    if (auto link = link_.lock()) return link;
    kj::throwFatalException(KJ_EXCEPTION(DISCONNECTED, "the client is gone"));
  }

  Backend& backend_;
  const StoreSettings& settings_;
  Relay* relay_;
  Relay::Order order_;
  ServerContext& server_context_;
  std::weak_ptr<ClientConnection> link_;
  std::uint64_t message_bytes_ = 0;  // Of the call that is being decoded.
  SplitChange split_;
  std::shared_ptr<SplitRead> split_read_;
  std::deque<MessageParts> unsent_dense_;
  Stamp dense_stamp_;
  ClientConnection::Charge dense_charge_;
  GatheredExtra extra_;
};

}  // namespace

schema::Store::Client make_rpc_service(NodeParts node, std::weak_ptr<ClientConnection> link) {
  return kj::heap<RpcService>(node, std::move(link));
}

}  // namespace embank
