#include "node/embedded/local_store.h"

#include "node/embedded/blocking_call.h"

namespace embank {
namespace {

class LocalTransport final : public UniformTransport<LocalTransport> {
 public:
  LocalTransport(std::shared_ptr<Engine> engine, std::chrono::duration<double> timeout)
      : engine_(std::move(engine)), timeout_(timeout) {}

  void close() override {
    if (engine_.use_count() == 1) engine_->close(timeout_);
  }

  bool shares_memory() const override { return true; }

  template <class Request>
  typename Request::Reply attempt(const Request& request, const CallContext& context) {
    return call_and_wait(
        request, context, [&](AnyCall call) { engine_->submit(std::move(call)); },
        &engine_->supervisor());
  }

 private:
  std::shared_ptr<Engine> engine_;
  std::chrono::duration<double> timeout_;
};

}  // namespace

Store local_client(std::shared_ptr<Engine> engine, ClientOptions options) {
  auto transport = std::make_shared<LocalTransport>(std::move(engine), options.timeout);
  return {std::move(transport), std::move(options)};
}

std::shared_ptr<Engine> start_engine(const NodeConfig& config, EngineOptions options) {
  auto engine = std::make_shared<Engine>(config.store, std::move(options));
  // A cluster's lead creates the configured tables once the cluster has formed.
  if (config.store.tables.empty() || !config.store.cluster.is_single()) return engine;
  const Store store = local_client(engine);
  for (const TableSpec& spec : config.store.tables) store.create_table(spec);
  return engine;
}

}  // namespace embank
