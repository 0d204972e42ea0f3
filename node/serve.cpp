#include "node/serve.h"

#include <kj/async-unix.h>
#include <kj/debug.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "actors/peer_link.h"
#include "client/socket.h"
#include "node/local_store.h"
#include "node/progress_line.h"
#include "node/rpc_front.h"

namespace embank {
namespace {

// How a node of a cluster is told to end. It then stops as on SIGTERM.
class Ending {
 public:
  void request(const Error& reason) {
    const std::lock_guard lock(mutex_);
    if (!reason_) reason_ = reason;
    kill(getpid(), SIGTERM);
  }

  bool was_requested() {
    const std::lock_guard lock(mutex_);
    return reason_.has_value();
  }

  void throw_reason() {
    const std::lock_guard lock(mutex_);
    if (reason_) throw Error(*reason_);
  }

 private:
  std::mutex mutex_;
  std::optional<Error> reason_;
};

void warn(const std::string& text) {
  spdlog::warn("{}", text);
}

kj::Own<kj::ConnectionReceiver> listen_on(const Address& address, kj::AsyncIoContext& io) {
  try {
    return io.provider->getNetwork().parseAddress(address.to_string()).wait(io.waitScope)->listen();
  } catch (const kj::Exception& failure) {
    throw Error(ErrorKind::unavailable, concat("cannot listen on ", address.to_string(), ": ",
                                               failure.getDescription().cStr()));
  }
}

std::shared_ptr<Engine> load(const NodeConfig& config, ClusterHooks hooks) {
  ProgressLine line("loaded");
  const auto on_progress = [&](const Progress& progress) {
    line.show(progress.done, progress.total);
    sigset_t pending;
    sigpending(&pending);
    if (sigismember(&pending, SIGTERM) != 0 || sigismember(&pending, SIGINT) != 0) {
      throw Error(ErrorKind::unavailable, "stopped while the store was being loaded");
    }
  };
  return start_engine(config,
                      {.warn = warn, .on_progress = on_progress, .cluster = std::move(hooks)});
}

std::string where_it_keeps(const StorageSettings& storage) {
  if (!storage.has_checkpoints()) return "in memory only";
  if (storage.data_dir.empty()) return "with checkpoints in " + printable(storage.checkpoint_dir);
  return concat("in ", printable(storage.data_dir), " with durability ",
                durability_name(storage.durability));
}

void introduce(const StoreSettings& settings, const std::shared_ptr<Engine>& engine) {
  for (const std::string& warning : engine->devices().warnings()) warn(warning);
  std::vector<std::string> devices;
  for (const Device device : engine->devices().defaults()) devices.push_back(device_name(device));
  const Seat seat = settings.seat();
  spdlog::info("node {} {}, on {}, and keeps its tables {}", quote(settings.node_name),
               seat.is_alone() ? concat("is at version ", local_client(engine).version())
               : seat.leads()  ? concat("leads ", seat.nodes, " nodes")
                               : "follows " + settings.describe_node(kLeadNode),
               join(devices), where_it_keeps(settings.storage));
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
  const StoreSettings& settings = config.store;
  const Seat seat = settings.seat();
  Ending ending;
  const auto end = [&](const Error& reason) { ending.request(reason); };
  const auto say_ready = [&] {
    if (!ending.was_requested())
      std::cout << "ready on " + address.to_string() + "\n" << std::flush;
  };
  std::optional<PeerLink> peers;
  std::optional<Relay> relay;
  if (!seat.is_alone()) {
    peers.emplace(settings);
    relay.emplace(settings, address);
  }
  const auto send = [&](NodeNumber to, std::string message) {
    peers->send(to, std::move(message));
  };
  const std::shared_ptr<Engine> engine = load(config, {send, say_ready, end});
  CallGatherer calls(*engine);
  KJ_DEFER(if (peers) peers->stop());
  if (peers) {
    const auto deliver = [&](NodeNumber from, std::optional<std::string> message) {
      engine->deliver(from, std::move(message));
    };
    peers->start(config.lead_peer,
                 {deliver, [&] { return connect_briefly(config.lead_peer); }, warn, end});
  }
  {
    kj::Timer& timer = io.provider->getTimer();
    RpcFront front({*engine, calls, settings, relay ? &*relay : nullptr}, timer);
    introduce(settings, engine);
    if (seat.is_alone()) say_ready();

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
  relay.reset();
  engine->close();
  ending.throw_reason();
}

}  // namespace embank
