#include "node/rpc_service.h"

#include <kj/debug.h>

#include <deque>
#include <map>

#include "core/spec_json.h"
#include "core/spec_rules.h"
#include "schemas/splitting.h"

namespace embank {
namespace {

// Submits a call, and resolves on this thread when it is done. Dropping the promise abandons it.
template <class Submit>
kj::Promise<void> run_call(Backend& backend, const std::shared_ptr<CallState>& state,
                           Submit submit) {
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
  return pair.promise.attach(kj::defer([&backend, state, handover] {
    if (!handover->done) backend.abandon(*state);
  }));
}

template <class T>
void append(std::vector<T>& to, std::vector<T> more) {
  wire::check_list_size(to.size() + more.size());
  to.insert(to.end(), std::make_move_iterator(more.begin()), std::make_move_iterator(more.end()));
}

void check_fit(const Read& read, const ReadReply& reply) {
  for (std::size_t i = 0; i < read.parts.size(); ++i) {
    check_sendable(read.parts[i].table.name, "row", read.parts[i].ids, reply.parts.at(i).rows.rows,
                   read.sent_as);
  }
}

// The most that a call's request or reply holds, as far as the front can know.
struct LikelyBytes {
  const Backend& backend;

  std::uint64_t operator()(const Read& read) const {
    // In a cluster, the table may be one that this node has not heard of yet.
    const std::uint64_t widest = std::max<std::uint64_t>(backend.widest_row(), 1024);
    std::uint64_t ids = 0;
    for (const ReadPart& part : read.parts) ids += part.ids.size();
    return std::min<std::uint64_t>(ids * widest, schema::MAX_PAYLOAD_BYTES);
  }
  // A client must be able to have every rank of a round in flight.
  std::uint64_t operator()(const Change& change) const {
    return payload_bytes(change) / (change.kind == ChangeKind::push ? ranks : 1);
  }
  std::uint64_t operator()(const Scan&) const { return ReadCheckpoint::kMostBytes; }
  std::uint64_t operator()(const ReadDense&) const { return schema::MAX_PAYLOAD_BYTES; }
  std::uint64_t operator()(const ReadCheckpoint& read) const {
    return std::min(read.size, ReadCheckpoint::kMostBytes);
  }
  std::uint64_t operator()(const auto&) const { return 0; }

  std::uint32_t ranks = 1;
};

class RpcService final : public schema::Store::Server {
 public:
  RpcService(NodeParts node, std::weak_ptr<ClientLink> link)
      : backend_(node.backend),
        settings_(node.settings),
        relay_(node.relay),
        link_(std::move(link)) {}

 protected:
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
                          params.getUsage()};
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
    return change(context, ChangeKind::create_table, [](auto params, Change& change) {
      change.spec = parse_spec(wire::read(params.getTable()), wire::read(params.getSpec()));
    });
  }

  kj::Promise<void> dropTable(DropTableContext context) override {
    return change(context, ChangeKind::drop_table, [](auto params, Change& change) {
      change.spec.name = wire::read(params.getTable());
    });
  }

  kj::Promise<void> push(PushContext context) override {
    return change(context, ChangeKind::push, [](auto params, Change& change) {
      change.dense_step = wire::read(params.getDenseStep());
      if (params.getRank() < 0) return;
      change.rank =
          static_cast<std::uint32_t>(std::min<std::int64_t>(params.getRank(), UINT32_MAX));
    });
  }

  kj::Promise<void> assign(AssignContext context) override {
    return change(context, ChangeKind::assign, [](auto params, Change& change) {
      change.steps = wire::unless_negative(params.getSteps());
    });
  }

  kj::Promise<void> remove(RemoveContext context) override {
    return change(context, ChangeKind::remove, [](auto, Change&) {});
  }

  kj::Promise<void> initDense(InitDenseContext context) override {
    return change(context, ChangeKind::init_dense, [](auto params, Change& change) {
      const std::string optimizer = wire::read(params.getOptimizer());
      if (!optimizer.empty()) change.dense_optimizer = parse_optimizer(optimizer);
      change.min_version = params.getMinVersion();
    });
  }

  kj::Promise<void> assignDense(AssignDenseContext context) override {
    return change(context, ChangeKind::assign_dense, [](auto, Change&) {});
  }

  kj::Promise<void> beginSplit(BeginSplitContext context) override {
    return answer_now(context, {}, [&] {
      split_.reset();
      check_push_size(context.getParams().getBytes(), settings_);
      split_ = {context.getParams().getBytes()};
    });
  }

  kj::Promise<void> addParts(AddPartsContext context) override {
    return answer_now(context, {}, [&] { split_ = continue_split(context.getParams()); });
  }

  kj::Promise<void> resolve(ResolveContext context) override {
    return serve<Resolve>(
        context, [](auto params) { return Resolve{wire::read(params.getChange())}; },
        write_outcome);
  }

  kj::Promise<void> checkpoint(CheckpointContext context) override {
    return job(context, JobRequest::Kind::checkpoint, [this](auto params, JobRequest& request) {
      request.full = params.getFull();
      extra_bytes_ = 0;
      for (auto& [name, bytes] : std::exchange(extra_, {})) {
        const auto kept = std::make_shared<std::vector<std::byte>>(std::move(bytes));
        request.extra[name] = {kept, kept->data(), kept->size()};
      }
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
      // Any error ends what was gathered.
      auto extra = std::exchange(extra_, {});
      const std::string name = wire::read(context.getParams().getName());
      const auto data = context.getParams().getBytes();
      const auto bytes = std::as_bytes(std::span(data.begin(), data.size()));
      const std::uint64_t total = std::exchange(extra_bytes_, 0) + name.size() + bytes.size();
      check_name("part of extra", name);
      check_push_size(total, settings_);
      extra[name].insert(extra[name].end(), bytes.begin(), bytes.end());
      extra_ = std::move(extra);
      extra_bytes_ = total;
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

  // The parts of a change so far, and how many of the declared bytes are still to come.
  struct Split {
    std::uint64_t missing_bytes = 0;
    MessageParts parts;
  };

  // decode(params) makes the request. encode(results, reply) runs only if it succeeds.
  template <class Request, class Context, class Decode, class Encode>
  kj::Promise<void> serve(Context context, Decode decode, Encode encode) {
    const auto call = std::make_shared<Call<Request>>();
    const auto params = context.getParams();
    const schema::Context::Reader header = params.getContext();
    call->seen = {header.getEpoch(), header.getVersion()};
    call->seat = {header.getRouting().getNode(), header.getRouting().getNodes()};
    call->deadline = Clock::now() + std::chrono::milliseconds(header.getTimeoutMillis());
    try {
      call->request = decode(params);
    } catch (const Error& error) {
      wire::write(context.getResults().initStatus(), {}, error);
      return kj::READY_NOW;
    }
    context.releaseParams();
    context.allowCancellation();
    bool is_relayed = relay_ != nullptr && call->seat.nodes == 0;
    if constexpr (std::is_same_v<Request, Hello>)
      is_relayed = is_relayed && !call->request.layout_only;
    // Once the reply is in the queue, it counts there.
    auto charge =
        link()->charge(LikelyBytes{backend_, settings_.training.grads_to_wait}(call->request));
    const auto submit = [&] { is_relayed ? relay_->submit(call, order_) : hand_over(call); };
    return run_call(backend_, call, submit)
        .then([this, context, call, encode]() mutable {
          // The default is a first segment of 8 KiB, which is zeroed.
          constexpr capnp::MessageSize kOutcomeSize{32, 0};
          auto results = std::is_same_v<Request, Change> ? context.getResults(kOutcomeSize)
                                                         : context.getResults();
          const std::optional<Error> error = this->final_error(*call);
          wire::write(results.initStatus(), call->reply.stamp, error);
          if (error) return;
          if constexpr (std::is_same_v<Request, Read>) {
            encode(results, call->reply, call->request.sent_as);
          } else {
            encode(results, call->reply);
          }
        })
        .attach(std::move(charge));
  }

  void hand_over(AnyCall call) { backend_.submit(std::move(call)); }

  void hand_over(const CallPtr<Read>& call) {
    split_read_ ? backend_.submit_piece(call, split_read_) : backend_.submit(call);
  }

  template <class Request>
  std::optional<Error> final_error(const Call<Request>& call) {
    std::optional<Error> error = call.error();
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
    KJ_DEFER(if (!more) split_read_ = nullptr);
    return serve<Read>(
        context,
        [&](schema::ReadRequest::Reader params) {
          Read request{kind, {}, params.getMinVersion(), schema::MAX_PAYLOAD_BYTES};
          request.sent_as = wire::read(params.getRowsType());
          for (TablePart& part : wire::read_all(params.getTables(), link()->messages())) {
            request.parts.push_back({std::move(part.table), std::move(part.ids)});
          }
          return request;
        },
        [this](auto results, const ReadReply& reply, DType type) {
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

  template <class Context, class DecodeOptions>
  kj::Promise<void> change(Context context, ChangeKind kind, DecodeOptions decode_options) {
    return serve<Change>(
        context,
        [&](auto params) {
          Change change{kind, wire::read(params.getChange())};
          if constexpr (requires { params.getSplit(); }) {
            MessageParts parts = params.getSplit() ? finish_split(params) : parts_of(params);
            change.tables = std::move(parts.tables);
            change.dense = std::move(parts.dense);
          }
          wire::read(params.getContext().getRouting(), change);
          decode_options(params, change);
          return change;
        },
        write_outcome);
  }

  static void write_outcome(schema::ChangeReply::Builder results, const Outcome& outcome) {
    results.setApplied(outcome.applied);
    results.setVersion(outcome.version);
    if (outcome.ticket.number != 0) wire::write(results.initTicket(), outcome.ticket);
    if (outcome.table) wire::write(results.initTable(), *outcome.table);
  }

  template <class Params>
  MessageParts parts_of(Params params) {
    MessageParts parts;
    if constexpr (requires { params.getTables(); }) {
      parts.tables = wire::read_all(params.getTables(), link()->messages());
    }
    if constexpr (requires { params.getDense(); }) {
      parts.dense = wire::read_all(params.getDense(), link()->messages());
    }
    return parts;
  }

  // Takes the split change away from the connection, so that any error ends it.
  template <class Params>
  Split continue_split(Params params) {
    if (!split_) throw invalid_argument("no split change is open: call beginSplit first");
    Split split = std::move(*split_);
    split_.reset();
    MessageParts more = parts_of(params);
    const std::uint64_t bytes = payload_bytes(more.tables, more.dense);
    if (bytes > split.missing_bytes) {
      throw invalid_argument("the split change has more bytes than beginSplit declared");
    }
    split.missing_bytes -= bytes;
    append(split.parts.tables, std::move(more.tables));
    append(split.parts.dense, std::move(more.dense));
    return split;
  }

  template <class Params>
  MessageParts finish_split(Params params) {
    Split split = continue_split(params);
    if (split.missing_bytes > 0) {
      throw invalid_argument("the split change lacks ", split.missing_bytes,
                             " of the bytes that beginSplit declared");
    }
    return std::move(split.parts);
  }

  void send_dense(schema::DenseReply::Builder results) {
    const std::vector<DensePart> parts = std::move(unsent_dense_.front().dense);
    unsent_dense_.pop_front();
    results.setChanged(true);
    results.setMore(!unsent_dense_.empty());
    wire::write_all(results.initDense(parts.size()), parts);
    keep_until_sent(parts);
  }

  // Copies of arrays share their memory.
  template <class Arrays>
  void keep_until_sent(const Arrays& arrays) {
    link()->keep_until_sent(std::make_shared<Arrays>(arrays));
  }

  std::shared_ptr<ClientLink> link() const {
    if (auto link = link_.lock()) return link;
    kj::throwFatalException(KJ_EXCEPTION(DISCONNECTED, "the client is gone"));
  }

  Backend& backend_;
  const StoreSettings& settings_;
  Relay* relay_;
  Relay::Order order_;
  std::weak_ptr<ClientLink> link_;
  std::optional<Split> split_;
  std::shared_ptr<SplitRead> split_read_;
  std::deque<MessageParts> unsent_dense_;
  Stamp dense_stamp_;
  std::map<std::string, std::vector<std::byte>> extra_;
  std::uint64_t extra_bytes_ = 0;
};

}  // namespace

schema::Store::Client make_rpc_service(NodeParts node, std::weak_ptr<ClientLink> link) {
  return kj::heap<RpcService>(node, std::move(link));
}

}  // namespace embank
