#include "node/serve.h"

#include <kj/async-unix.h>
#include <kj/debug.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "actors/peer_link.h"
#include "actors/store_state.h"
#include "client/socket.h"
#include "gpu/gpus.h"
#include "node/call_gatherer.h"
#include "node/follower/tracker.h"
#include "node/local_store.h"
#include "node/progress_line.h"
#include "node/rpc_front.h"

namespace embank {
namespace {

// How a node of a cluster, or a follower, is told to end. It then stops as on SIGTERM.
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

std::string default_devices(const NodeDevices& devices) {
  std::vector<std::string> names;
  for (const Device device : devices.defaults()) names.push_back(device_name(device));
  return join(names);
}

void introduce(const StoreSettings& settings, const std::shared_ptr<Engine>& engine) {
  for (const std::string& warning : engine->devices().warnings()) warn(warning);
  const Seat seat = settings.seat();
  spdlog::info("node {} {}, on {}, and keeps its tables {}", quote(settings.node_name),
               seat.is_alone() ? concat("is at version ", local_client(engine).version())
               : seat.leads()  ? concat("leads ", seat.nodes, " nodes")
                               : "follows " + settings.describe_node(kLeadNode),
               default_devices(engine->devices()), where_it_keeps(settings.storage));
}

// The usual soft limit of 1,024 would be a limit on trainers.
void allow_many_sockets() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void prepare_process() {
  // This blocks the signals, and later threads inherit that, so only the event loop sees them.
  kj::UnixEventPort::captureSignal(SIGTERM);
  kj::UnixEventPort::captureSignal(SIGINT);
  std::signal(SIGXFSZ,
              SIG_IGN);  // A limit on the size of files is then an error, like a full disk.
  allow_many_sockets();
}

void announce_ready(const Address& address) {
  std::cout << "ready on " + address.to_string() + "\n" << std::flush;
}

// `shut_down` ends the calls that wait.
void answer_until_signal(NodeParts node, kj::AsyncIoContext& io,
                         kj::Own<kj::ConnectionReceiver> listener,
                         const std::function<void()>& shut_down) {
  {
    kj::Timer& timer = io.provider->getTimer();
    RpcFront front(node, timer);
    io.unixEventPort.onSignal(SIGTERM)
        .exclusiveJoin(io.unixEventPort.onSignal(SIGINT))
        .ignoreResult()
        .exclusiveJoin(front.accept_from(*listener))
        .wait(io.waitScope);

    spdlog::info("shutting down");
    listener = nullptr;
    shut_down();
    // Time for the answers to calls in flight, so that their clients know the outcome.
    timer.afterDelay(200 * kj::MILLISECONDS).wait(io.waitScope);
  }
  io.waitScope.cancelAllDetached();
}

// A follower may share its file with the trainer, and then leaves the trainer's part alone.
StoreSettings follower_settings(StoreSettings settings, const std::filesystem::path& path) {
  if (path.empty()) throw invalid_argument("--follow needs a path that is not empty");
  std::error_code unknown;
  if (std::filesystem::exists(path, unknown) && !std::filesystem::is_directory(path, unknown) &&
      path.filename() != kManifestName) {
    throw invalid_argument("--follow takes a directory, and ", printable(path.string()),
                           " is none");
  }
  if (settings.storage.has_checkpoints()) {
    warn("data_dir and [checkpoint] have no effect with --follow: a follower writes nothing");
  }
  settings.storage = {};
  settings.training = {};
  return settings;
}

}  // namespace

void serve(const NodeConfig& config) {
  prepare_process();
  kj::AsyncIoContext io = kj::setupAsyncIo();
  kj::Own<kj::ConnectionReceiver> listener = listen_on(config.listen, io);
  const Address address{config.listen.host, static_cast<std::uint16_t>(listener->getPort())};
  const StoreSettings& settings = config.store;
  const Seat seat = settings.seat();
  Ending ending;
  const auto end = [&](const Error& reason) { ending.request(reason); };
  const auto say_ready = [&] {
    if (!ending.was_requested()) announce_ready(address);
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
  introduce(settings, engine);
  if (seat.is_alone()) say_ready();
  answer_until_signal({calls, settings, relay ? &*relay : nullptr}, io, kj::mv(listener),
                      [&] { engine->shut_down(); });
  relay.reset();
  engine->close();
  ending.throw_reason();
}

void follow(const NodeConfig& config, const std::filesystem::path& path) {
  const StoreSettings settings = follower_settings(config.store, path);
  prepare_process();
  kj::AsyncIoContext io = kj::setupAsyncIo();
  kj::Own<kj::ConnectionReceiver> listener = listen_on(config.listen, io);
  const Address address{config.listen.host, static_cast<std::uint16_t>(listener->getPort())};
  const Site site{settings, NodeDevices(settings.devices), local_file_system(), warn};
  for (const std::string& warning : site.devices.warnings()) warn(warning);
  KJ_DEFER(if (site.devices.used_gpus()) gpu::drain());

  Ending ending;
  ProgressLine line("loaded");
  const auto ready = [&](const ServedVersion& served) {
    line.clear();
    spdlog::info("node {} is at version {}, on {}, and follows {}", quote(settings.node_name),
                 served.lineage.version, default_devices(site.devices), printable(path.string()));
    announce_ready(address);
  };
  Replica replica(site);
  const Tracker tracker(
      site, path, replica,
      {.on_first_load = [&](const Progress& progress) { line.show(progress.done, progress.total); },
       .ready = ready,
       .inform = [](const std::string& text) { spdlog::info("{}", text); },
       .give_up = [&](const Error& reason) { ending.request(reason); }});
  answer_until_signal({replica, settings}, io, kj::mv(listener), [&] { replica.shut_down(); });
  ending.throw_reason();
}

}  // namespace embank
