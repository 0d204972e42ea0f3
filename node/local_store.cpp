#include "node/local_store.h"

#include "actors/engine.h"
#include "client/transport.h"

namespace embank {
namespace {

struct Completion {
  std::mutex mutex;
  std::condition_variable changed;
  bool done = false;
};

class LocalTransport final : public UniformTransport<LocalTransport> {
 public:
  explicit LocalTransport(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

  void close() override {
    if (engine_.use_count() == 1) engine_->close();
  }

  bool shares_memory() const override { return true; }

  template <class Request>
  typename Request::Reply attempt(const Request& request, const CallContext& context) {
    const auto call = std::make_shared<Call<Request>>();
    const auto completion = std::make_shared<Completion>();
    call->request = request;
    call->seen = context.seen;
    call->deadline = Clock::now() + context.deadline.time_for_node();
    call->on_done = [completion] {
      const std::lock_guard lock(completion->mutex);
      completion->done = true;
      completion->changed.notify_one();
    };
    engine_->submit(call);
    try {
      std::unique_lock lock(completion->mutex);
      if (!context.deadline.wait(completion->changed, lock, [&] { return completion->done; })) {
        throw NoAnswer(ErrorKind::timeout,
                       concat("the store did not finish the call within ",
                              context.deadline.timeout_seconds(), " s"),
                       true);
      }
    } catch (...) {
      call->abandon();
      throw;
    }
    if (const std::optional<Error>& error = call->error()) throw Error(*error);
    return std::move(call->reply);
  }

 private:
  std::shared_ptr<Engine> engine_;
};

}  // namespace

Store local_client(std::shared_ptr<Engine> engine, ClientOptions options) {
  return {std::make_shared<LocalTransport>(std::move(engine)), std::move(options)};
}

std::shared_ptr<Engine> start_engine(const NodeConfig& config, EngineOptions options) {
  auto engine = std::make_shared<Engine>(config.store, std::move(options));
  // A cluster's lead creates them once the cluster has formed.
  if (config.store.tables.empty() || !config.store.seat().is_alone()) return engine;
  const Store store = local_client(engine);
  for (const TableSpec& spec : config.store.tables) store.create_table(spec);
  return engine;
}

}  // namespace embank
