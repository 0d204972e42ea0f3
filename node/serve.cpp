#include "node/serve.h"

#include <kj/async-unix.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <csignal>
#include <iostream>

#include "actors/engine.h"
#include "node/local_store.h"
#include "node/progress_line.h"
#include "node/rpc_service.h"

namespace embank {
namespace {

// Accepts clients, and gives each a service of its own.
class RpcFront final : private kj::TaskSet::ErrorHandler {
 public:
  RpcFront(Engine& engine, const StoreSettings& settings, kj::Timer& timer)
      : engine_(engine), settings_(settings), timer_(timer), clients_(*this) {}

  // Never ends by itself.
  kj::Promise<void> accept_from(kj::ConnectionReceiver& listener) {
    return kj::evalNow([&] { return listener.accept(); })
        .then([this](kj::Own<kj::AsyncIoStream> socket) { admit(kj::mv(socket)); })
        .catch_([this](const kj::Exception& failure) {
          // Most likely out of descriptors. The clients wait in the backlog until some are free.
          spdlog::warn("cannot accept a client: {}", failure.getDescription().cStr());
          return timer_.afterDelay(250 * kj::MILLISECONDS);
        })
        .then([this, &listener] { return accept_from(listener); });
  }

 private:
  void admit(kj::Own<kj::AsyncIoStream> socket) {
    const int on = 1;
    socket->setsockopt(IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    socket->setsockopt(SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    auto link = std::make_shared<ClientLink>(kj::mv(socket));
    auto rpc =
        kj::heap(capnp::makeRpcServer(link->network(), make_rpc_service(engine_, settings_, link)));
    auto disconnected = link->network().onDisconnect();
    clients_.add(disconnected.attach(kj::mv(rpc)).attach(kj::mv(link)));
  }

  void taskFailed(kj::Exception&& failure) override {
    spdlog::warn("dropped a client: {}", printable(failure.getDescription().cStr()));
  }

  Engine& engine_;
  const StoreSettings& settings_;
  kj::Timer& timer_;
  kj::TaskSet clients_;
};

kj::Own<kj::ConnectionReceiver> listen_on(const Address& address, kj::AsyncIoContext& io) {
  try {
    return io.provider->getNetwork().parseAddress(address.to_string()).wait(io.waitScope)->listen();
  } catch (const kj::Exception& failure) {
    throw Error(ErrorKind::unavailable, concat("cannot listen on ", address.to_string(), ": ",
                                               failure.getDescription().cStr()));
  }
}

std::shared_ptr<Engine> load(const NodeConfig& config) {
  ProgressLine line("loaded");
  const auto on_progress = [&](const Progress& progress) {
    line.show(progress.done, progress.total);
    sigset_t pending;
    sigpending(&pending);
    if (sigismember(&pending, SIGTERM) != 0 || sigismember(&pending, SIGINT) != 0) {
      throw Error(ErrorKind::unavailable, "stopped while the store was being loaded");
    }
  };
  return start_engine(config, {.warn = [](const std::string& text) { spdlog::warn("{}", text); },
                               .on_progress = on_progress});
}

std::string where_it_keeps(const StorageSettings& storage) {
  if (!storage.has_checkpoints()) return "in memory only";
  if (storage.data_dir.empty()) return "with checkpoints in " + printable(storage.checkpoint_dir);
  return concat("in ", printable(storage.data_dir), " with durability ",
                durability_name(storage.durability));
}

// The usual soft limit of 1,024 would be a limit on trainers.
void allow_many_sockets() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

void serve(const NodeConfig& config) {
  // This blocks the signals, and later threads inherit that, so only the event loop sees them.
  kj::UnixEventPort::captureSignal(SIGTERM);
  kj::UnixEventPort::captureSignal(SIGINT);
  std::signal(SIGXFSZ,
              SIG_IGN);  // A limit on the size of files is then an error, like a full disk.
  allow_many_sockets();

  kj::AsyncIoContext io = kj::setupAsyncIo();
  kj::Own<kj::ConnectionReceiver> listener = listen_on(config.listen, io);
  const Address address{config.listen.host, static_cast<std::uint16_t>(listener->getPort())};
  const std::shared_ptr<Engine> engine = load(config);
  {
    kj::Timer& timer = io.provider->getTimer();
    RpcFront front(*engine, config.store, timer);
    for (const std::string& warning : engine->devices().warnings()) spdlog::warn("{}", warning);
    std::vector<std::string> devices;
    for (const Device device : engine->devices().defaults()) devices.push_back(device_name(device));
    spdlog::info("node {} is at version {}, on {}, and keeps its tables {}",
                 quote(config.store.node_name), local_client(engine).version(), join(devices),
                 where_it_keeps(config.store.storage));
    std::cout << "ready on " << address.to_string() << std::endl;

    io.unixEventPort.onSignal(SIGTERM)
        .exclusiveJoin(io.unixEventPort.onSignal(SIGINT))
        .ignoreResult()
        .exclusiveJoin(front.accept_from(*listener))
        .wait(io.waitScope);

    spdlog::info("shutting down");
    listener = nullptr;
    engine->shut_down();
    // Time for the answers to calls in flight, so that their clients know the outcome.
    timer.afterDelay(200 * kj::MILLISECONDS).wait(io.waitScope);
  }
  io.waitScope.cancelAllDetached();
  engine->close();
}

}  // namespace embank
