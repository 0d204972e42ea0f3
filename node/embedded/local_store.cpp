#include "node/embedded/local_store.h"

#include "core/specs/spec_changes.h"
#include "node/embedded/blocking_call.h"

namespace embank {
namespace {

class LocalTransport final : public UniformTransport<LocalTransport> {
 public:
  LocalTransport(std::shared_ptr<Engine> engine, std::chrono::duration<double> timeout)
      : engine_(std::move(engine)), timeout_(timeout) {}

  void close() override {
    while_open_ = nullptr;
    if (engine_.use_count() == 1) engine_->close(timeout_);
  }

  bool is_in_process() const override { return true; }

  template <class Request>
  typename Request::Reply attempt(const Request& request, const CallContext& context) {
    const auto submit = [&](AnyCall call) {
      state_of(call).connection = connection_;
      engine_->submit(std::move(call));
    };
    try {
      return call_and_wait(request, context, submit, &engine_->supervisor());
    } catch (const Error& error) {
      // The store has done nothing, and the session sends a call again after NoAnswer.
      if (error.kind() != ErrorKind::busy) throw;
      throw NoAnswer(ErrorKind::unavailable, error.what(), false);
    }
  }

 private:
  std::shared_ptr<Engine> engine_;
  std::chrono::duration<double> timeout_;
  std::shared_ptr<const ClientLink> while_open_ = std::make_shared<ClientLink>();
  const std::weak_ptr<const ClientLink> connection_ = while_open_;
};

}  // namespace

Store local_client(std::shared_ptr<Engine> engine, ClientOptions options) {
  auto transport = std::make_shared<LocalTransport>(std::move(engine), options.timeout);
  return {std::move(transport), std::move(options)};
}

std::shared_ptr<Engine> start_engine(const NodeConfig& config, EngineOptions options) {
  const auto warn = options.warn;
  auto engine = std::make_shared<Engine>(config.store, std::move(options));
  // A cluster's lead creates the configured tables once the cluster has formed.
  if (!config.store.cluster.is_single()) return engine;
  if (config.store.tables.empty() && !config.is_embedded) return engine;
  const auto timeout = std::chrono::duration_cast<Clock::duration>(ClientOptions().timeout);
  const auto transport = std::make_shared<LocalTransport>(engine, timeout);
  const auto call = [&](const auto& request) {
    bool maybe_delivered = false;
    return call_until_answered(*transport, request, {{}, Deadline(timeout)}, maybe_delivered);
  };
  const Description found = call(Describe{.everything = true});
  // The clients of an embedded store ended with it, so none comes back for its draft. If a full
  // disk refuses the drop, the store drops the draft later.
  for (const TableInfo& draft : found.drafts) {
    if (config.is_embedded) failure_of([&] { call(Change{DropTable{draft.spec.name, draft.id}}); });
  }
  std::map<std::string_view, const TableInfo*> stored;
  for (const TableInfo& table : found.tables) stored[table.spec.name] = &table;
  for (const TableSpec& spec : config.store.tables) {
    const CreateTable create = configured_table(config.store, spec);
    const auto warning = overruled_configuration(create, stored[spec.name]);
    if (!warning) call(Change{create});
    if (warning && warn) warn(*warning);
  }
  return engine;
}

}  // namespace embank
