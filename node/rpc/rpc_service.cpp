#include "node/rpc/rpc_service.h"

#include <capnp/schema.h>
#include <kj/debug.h>

#include <deque>

#include "core/specs/spec_json.h"
#include "node/rpc/connection_list.h"
#include "node/rpc/gathered.h"

namespace embank {
namespace {

// For a reply that has little but its status. The default is a first segment of 8 KiB, zeroed.
constexpr capnp::MessageSize kSmallReply{32, 0};

struct Method {
  std::string_view name = "that";
  Rights needs = Rights::write;
};

// A method that is not listed here needs all rights.
Method method_of(std::uint16_t ordinal) {
  static const std::vector<Method> methods = [] {
    const capnp::InterfaceSchema store = capnp::Schema::from<schema::Store>();
    std::vector<Method> all;
    for (const auto method : store.getMethods())
      all.push_back({method.getProto().getName().cStr()});
    for (const char* name : {"login", "greet", "prove"}) {
      all[store.getMethodByName(name).getOrdinal()].needs = Rights::none;
    }
    // For createTable and readCheckpoint, the dispatcher may ask for more.
    for (const char* name :
         {"hello", "describe", "pull", "retrieve", "contains", "scan", "pullDense", "moreDense",
          "checkpoints", "readCheckpoint", "createTable", "inspect"}) {
      all[store.getMethodByName(name).getOrdinal()].needs = Rights::read;
    }
    return all;
  }();
  return ordinal < methods.size() ? methods[ordinal] : Method();
}

// Submits a call, and resolves on this thread when it is done. Dropping the promise abandons it.
kj::Promise<void> run_call(Dispatcher& dispatcher, const std::shared_ptr<CallScope>& scope) {
  struct Handover {
    std::mutex mutex;
    std::atomic<bool> done = false;
    kj::Own<kj::CrossThreadPromiseFulfiller<void>> waiter;
  };
  const auto handover = std::make_shared<Handover>();
  const bool is_last = dispatcher.submit(*scope, [handover] {
    const std::lock_guard lock(handover->mutex);
    handover->done = true;
    if (handover->waiter.get() != nullptr) handover->waiter->fulfill();
  });

  // A small call is done already, and needs no wake-up from another thread.
  kj::Promise<void> done = nullptr;
  if (const std::lock_guard lock(handover->mutex); handover->done) {
    done = kj::READY_NOW;
  } else {
    auto pair = kj::newPromiseAndCrossThreadFulfiller<void>();
    handover->waiter = kj::mv(pair.fulfiller);
    done = pair.promise.attach(kj::defer([&dispatcher, scope, handover] {
      if (!handover->done) dispatcher.abandon(*scope, {handover, &handover->done});
    }));
  }
  if (is_last) return done;
  return done.then([&dispatcher, scope] { return run_call(dispatcher, scope); });
}

class RpcService final : public schema::Store::Server {
 public:
  explicit RpcService(const std::shared_ptr<ClientConnection>& connection)
      : dispatcher_(connection->context().dispatcher),
        caller_(connection->caller()),
        connection_(connection) {}

  // No handler runs, and nothing is decoded, without the rights for it.
  DispatchCallResult dispatchCall(
      std::uint64_t interface, std::uint16_t ordinal,
      capnp::CallContext<capnp::AnyPointer, capnp::AnyPointer> context) override {
    connection();  // Throws if the client is gone.
    const Method method = method_of(ordinal);
    const std::optional<Error> refusal = dispatcher_.authorize(*caller_, method.needs, method.name);
    if (!refusal) return Server::dispatchCall(interface, ordinal, context);
    // Every reply starts with its status, so this type of reply serves for all methods.
    auto results = context.getResults(kSmallReply).initAs<schema::Store::AddPartsResults>();
    wire::write(results.initStatus(), {}, refusal);
    return {kj::READY_NOW, false};
  }

 protected:
  kj::Promise<void> login(LoginContext context) override {
    caller_->log_in(wire::read(context.getParams().getToken()));
    return tell_rights(context.getResults());
  }

  kj::Promise<void> greet(GreetContext context) override {
    auto results = context.getResults();
    if (caller_->refusal()) return tell_rights(results);
    results.setConnection(connection()->id());
    const ServerContext& server = connection()->context();
    if (wire::read(context.getParams().getFrom()) == caller_->address() &&
        server.connections.offer_shared_memory(connection()->id())) {
      results.setLocalSocket(wire::text(server.local_socket));
    }
    if (!dispatcher_.tokens().write.empty()) {
      results.setChallenge({caller_->challenge().data(), caller_->challenge().size()});
    }
    return kj::READY_NOW;
  }

  kj::Promise<void> prove(ProveContext context) override {
    const capnp::Data::Reader proof = context.getParams().getProof();
    const bool claims_tls = context.getParams().getTls();
    // A node without a certificate may stand behind a proxy that has one, so it takes either claim.
    if (connection()->context().speaks_tls && !claims_tls && proof.size() > 0 &&
        !dispatcher_.tokens().write.empty()) {
      caller_->refuse(tls_required());
    }
    caller_->prove({proof.begin(), proof.size()}, claims_tls);
    return tell_rights(context.getResults());
  }

  kj::Promise<void> inspect(InspectContext context) override {
    const auto found =
        connection()->context().connections.inspect(context.getParams().getConnection());
    auto results = context.getResults();
    if (!found) return kj::READY_NOW;
    results.setOpen(true);
    results.setBytesReceived(found->bytes_received);
    results.setHeldBack(found->is_held_back);
    return kj::READY_NOW;
  }

  kj::Promise<void> hello(HelloContext context) override {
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
          return Describe{wire::read_all(params.getTables()), params.getEverything(),
                          params.getUsage(), params.getActivity()};
        },
        [this](auto results, const Description& description) {
          results.setReadOnly(description.is_read_only || caller_->rights() == Rights::read);
          wire::write(results.initSettings(), description.settings);
          wire::write_all(results.initTables(description.tables.size()), description.tables);
          wire::write_all(results.initDrafts(description.drafts.size()), description.drafts);
          if (!description.activity.empty())
            wire::write_all(results.initActivity(description.activity.size()),
                            description.activity);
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
          dense_charge_ = caller_->charge(payload_bytes({}, parts), Caller::Use::gathered);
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
    return create(context, false);
  }
  kj::Promise<void> createDraft(CreateDraftContext context) override {
    return create(context, true);
  }

  kj::Promise<void> dropTable(DropTableContext context) override {
    return change(context, [](auto params) {
      return DropTable{wire::read(params.getTable()), params.getDraftId()};
    });
  }

  kj::Promise<void> alterTable(AlterTableContext context) override {
    return change(context, [](auto params) {
      return AlterTable{wire::read(params.getTable()), wire::read(params.getOptions())};
    });
  }

  kj::Promise<void> renameTable(RenameTableContext context) override {
    return change(context, [](auto params) {
      return RenameTable{wire::read(params.getTable()), wire::read(params.getNewName())};
    });
  }

  kj::Promise<void> publishDrafts(PublishDraftsContext context) override {
    return change(context,
                  [](auto params) { return PublishDrafts{wire::read_all(params.getDrafts())}; });
  }

  kj::Promise<void> push(PushContext context) override {
    return change(context, [](auto params) {
      PushGradients push{.dense_step = wire::read(params.getDenseStep())};
      const std::int64_t rank = std::min<std::int64_t>(params.getRank(), UINT32_MAX);
      if (rank >= 0) push.rank = static_cast<std::uint32_t>(rank);
      if (params.hasRound()) push.round = wire::read(params.getRound());
      return push;
    });
  }

  kj::Promise<void> assign(AssignContext context) override {
    return change(context, [](auto params) {
      return AssignRows{.steps = wire::unless_negative(params.getSteps()),
                        .digest = params.getDigest()};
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
    return answer_now(
        context, {}, [&] { split_.begin(context.getParams().getBytes(), dispatcher_.settings()); });
  }

  kj::Promise<void> addParts(AddPartsContext context) override {
    return answer_now(context, {}, [&] {
      split_.add(*connection(), [&] { return parts_of(context.getParams()); });
    });
  }

  kj::Promise<void> resolve(ResolveContext context) override {
    return serve<Resolve>(
        context, [](auto params) { return Resolve{wire::read(params.getChange())}; },
        write_change_reply);
  }

  kj::Promise<void> checkpoint(CheckpointContext context) override {
    return job(context, JobRequest::Kind::checkpoint, [this](auto params, JobRequest& request) {
      request.full = params.getFull();
      request.extra = extra_.take();
      if (params.hasTag()) request.tag = wire::read(params.getTag());
      request.purpose = static_cast<CheckpointPurpose>(
          std::min(params.getPurpose(), schema::CheckpointPurpose::UNDO));
      request.saved_tables = wire::read_all(params.getSavedTables());
    });
  }

  kj::Promise<void> untag(UntagContext context) override {
    return job(context, JobRequest::Kind::untag,
               [](auto params, JobRequest& request) { request.tag = wire::read(params.getTag()); });
  }

  kj::Promise<void> restore(RestoreContext context) override {
    return job(context, JobRequest::Kind::restore, [](auto params, JobRequest& request) {
      request.which = wire::read(params.getTarget());
      request.restore = wire::read(params.getOptions());
    });
  }

  kj::Promise<void> awaitJob(AwaitJobContext context) override {
    return job(context, JobRequest::Kind::await, [](auto, JobRequest&) {});
  }

  kj::Promise<void> addExtra(AddExtraContext context) override {
    return answer_now(context, {}, [&] {
      const auto data = context.getParams().getBytes();
      extra_.add(*connection(), wire::read(context.getParams().getName()),
                 std::as_bytes(std::span(data.begin(), data.size())), dispatcher_.settings());
    });
  }

  kj::Promise<void> checkpoints(CheckpointsContext context) override {
    return serve<ListCheckpoints>(
        context,
        [](auto params) {
          ListCheckpoints request;
          if (params.hasOnly()) request.only = wire::read(params.getOnly());
          request.abandoned = static_cast<ListCheckpoints::Abandoned>(
              std::min(params.getAbandoned(), schema::Abandoned::EVERY));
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
  template <class Context>
  kj::Promise<void> create(Context context, bool is_draft) {
    return change(context, [is_draft](auto params) {
      const std::string options = wire::read(params.getSpec());
      return CreateTable{.spec = parse_spec(wire::read(params.getTable()), options),
                         .stated = options,
                         .is_draft = is_draft};
    });
  }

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

  template <class Results>
  kj::Promise<void> tell_rights(Results results) {
    if (const auto refusal = dispatcher_.authorize(*caller_, Rights::read, "")) {
      wire::write(results.initStatus(), {}, refusal);
    } else if constexpr (requires { results.getReadOnly(); }) {
      results.setReadOnly(caller_->rights() == Rights::read);
    }
    return kj::READY_NOW;
  }

  // decode(params) makes the request. encode(results, reply) runs only if it succeeds.
  template <class Request, class Context, class Decode, class Encode>
  kj::Promise<void> serve(Context context, Decode decode, Encode encode) {
    Arrival arrival{.split = split_read_};
    const auto call = std::make_shared<Call<Request>>();
    const auto params = context.getParams();
    const schema::Context::Reader header = params.getContext();
    call->seen = {header.getEpoch(), header.getVersion()};
    call->author = wire::read(header.getAuthor());
    call->node_rank = {header.getRouting().getNode(), header.getRouting().getNodes()};
    arrival.is_from_relay = header.getRouting().getRelayed();
    call->deadline = arrival.time - connection()->last_message_delay() +
                     std::chrono::milliseconds(header.getTimeoutMillis());
    message_bytes_ = connection()->last_message_bytes();
    try {
      call->request = decode(params);
    } catch (const Error& error) {
      arrival.malformed = error;
    }
    arrival.message_bytes = message_bytes_;
    context.releaseParams();
    context.allowCancellation();
    const std::shared_ptr<CallScope> scope = dispatcher_.accept(caller_, call, std::move(arrival));
    return run_call(dispatcher_, scope).then([this, context, call, encode, scope]() mutable {
      const std::shared_ptr<ClientConnection> client = connection();
      const std::optional<Error> error = dispatcher_.conclude(*scope);
      auto results =
          std::is_same_v<Request, Change> ? context.getResults(kSmallReply) : context.getResults();
      wire::write(results.initStatus(), call->reply.stamp, error);
      if constexpr (std::is_same_v<Request, Read>) {
        // A split read ends with a piece that failed, but one that was told `busy` comes again.
        if (error && !scope->was_refused()) split_read_ = nullptr;
        if (!error) encode(results, call->reply, call->request.sent_as);
      } else {
        if (!error) encode(results, call->reply);
      }
      if (auto charge = dispatcher_.end(*scope, client->has_unsent_replies())) {
        client->keep_until_sent(std::move(charge));
      }
    });
  }

  // For calls that concern only this connection, and so never reach the store.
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
          for (TablePart& part : wire::read_all(params.getTables(), connection()->buffers())) {
            request.parts.push_back({std::move(part.table), std::move(part.ids)});
          }
          return request;
        },
        [this, ends = more ? nullptr : split_read_.get()](auto results, const ReadReply& reply,
                                                          DType type) {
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
        write_change_reply);
  }

  static void write_change_reply(schema::ChangeReply::Builder results, const ChangeReply& reply) {
    results.setApplied(reply.applied);
    results.setVersion(reply.version);
    if (reply.ticket.number != 0) wire::write(results.initTicket(), reply.ticket);
    if (reply.table) wire::write(results.initTable(), *reply.table);
  }

  template <class Params>
  MessageParts parts_of(Params params) {
    MessageParts parts;
    if constexpr (requires { params.getTables(); }) {
      parts.tables = wire::read_all(params.getTables(), connection()->buffers());
    }
    if constexpr (requires { params.getDense(); }) {
      parts.dense = wire::read_all(params.getDense(), connection()->buffers());
    }
    return parts;
  }

  template <class Params>
  MessageParts finish_split(Params params) {
    SplitChange::Whole whole = split_.finish(*connection(), [&] { return parts_of(params); });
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
    connection()->keep_until_sent(std::make_shared<Arrays>(arrays));
  }

  std::shared_ptr<ClientConnection> connection() const {
    if (auto alive = connection_.lock()) return alive;
    kj::throwFatalException(KJ_EXCEPTION(DISCONNECTED, "the client is gone"));
  }

  Dispatcher& dispatcher_;
  const std::shared_ptr<Caller> caller_;
  std::weak_ptr<ClientConnection> connection_;
  std::uint64_t message_bytes_ = 0;  // Of the call that is being decoded.
  SplitChange split_;
  std::shared_ptr<SplitRead> split_read_;
  std::deque<MessageParts> unsent_dense_;
  Stamp dense_stamp_;
  Caller::Charge dense_charge_;
  GatheredExtra extra_;
};

}  // namespace

schema::Store::Client make_rpc_service(const std::shared_ptr<ClientConnection>& connection) {
  return kj::heap<RpcService>(connection);
}

}  // namespace embank
