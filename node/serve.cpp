#include "node/serve.h"

#include <kj/debug.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <thread>

#include "actors/caf/peer_link.h"
#include "actors/recovery/store_state.h"
#include "client/transport/transport.h"
#include "gpu/gpus.h"
#include "node/cli/progress_line.h"
#include "node/embedded/local_store.h"
#include "node/logging.h"
#include "node/peer/peer_gate.h"
#include "node/process.h"
#include "node/rpc/call_gatherer.h"
#include "node/servers.h"
#include "node/serving/checkpoint_watcher.h"

namespace embank {
namespace {

// Lets any thread stop the node as SIGTERM would, and keeps the reason for the exit message.
class StopRequest {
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

// For when an orderly end would wait for ever. The files are left as a crash would leave them.
[[noreturn]] void end_process(const char* reason) {
  if (failure_of([&] { log_error(reason); })) std::fprintf(stderr, "embank: %s\n", reason);
  std::_Exit(1);
}

// Ends the process if this object still lives five seconds after `is_stopping` has become true. It
// is for work that a stop waits for, and that may hang inside a disk.
class StopDeadline {
 public:
  StopDeadline(std::function<bool()> is_stopping, std::string reason)
      : thread_([is_stopping = std::move(is_stopping),
                 reason = std::move(reason)](const std::stop_token& over) {
          constexpr int kChecks = 50;
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any never;
          for (int checks = 0; checks < kChecks; checks += is_stopping() ? 1 : 0) {
            never.wait_for(lock, over, std::chrono::milliseconds(100), [] { return false; });
            if (over.stop_requested()) return;
          }
          end_process(reason.c_str());
        }) {}

 private:
  std::jthread thread_;
};

std::shared_ptr<Engine> load(const NodeConfig& config, ClusterHooks hooks) {
  const StopDeadline deadline(
      stop_is_pending,
      "stopped while the store was being loaded, from a disk that is very slow or hangs");
  ProgressLine line("loaded");
  const auto on_progress = [&](const Progress& progress) {
    line.show(progress.done, progress.total);
    if (stop_is_pending()) {
      throw Error(ErrorKind::unavailable, "stopped while the store was being loaded");
    }
  };
  return start_engine(config, {.warn = log_warning,
                               .on_progress = on_progress,
                               .cluster = std::move(hooks),
                               .on_failure = end_process});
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

void log_start(const StoreSettings& settings, const std::shared_ptr<Engine>& engine) {
  for (const std::string& warning : engine->devices().warnings()) log_warning(warning);
  const NodeRank node_rank = settings.node_rank();
  const std::string role =
      node_rank.is_alone() ? concat("is at version ", local_client(engine).version())
      : settings.leads()   ? concat("leads ", node_rank.nodes, " nodes")
                           : "follows " + settings.cluster.describe(settings.cluster.lead());
  log_info(concat("node ", quote(settings.node_name), " ", role, ", on ",
                  default_devices(engine->devices()), ", and keeps its tables ",
                  where_it_keeps(settings.storage)));
}

// Makes the node a client of its own cluster. It has all rights, because the dispatcher has checked
// those of its callers.
std::shared_ptr<Transport> own_router(const NodeConfig& config, const Address& listening) {
  const AccessConfig& access = config.access;
  if (!access.clients_speak_tls()) return make_router({listening}, {access.tokens.write});
  // With TLS it dials its advertised address, which is the name on its certificate.
  return make_router({Address::parse(config.store.cluster.nodes()[config.store.node].address)},
                     {access.tokens.write, std::make_shared<Tls>(Tls::Role::client, access.tls)});
}

// A follower may use the same configuration file as the node that trains, so it ignores the
// settings for storage and training.
StoreSettings follower_settings(StoreSettings settings, const std::filesystem::path& path) {
  if (path.empty()) throw invalid_argument("--follow needs a path that is not empty");
  std::error_code unknown;
  if (std::filesystem::exists(path, unknown) && !std::filesystem::is_directory(path, unknown) &&
      path.filename() != kManifestName) {
    throw invalid_argument("--follow takes a directory, and ", printable(path.string()),
                           " is none");
  }
  if (settings.storage.has_checkpoints()) {
    log_warning(
        "data_dir and [checkpoint] have no effect with --follow: a follower writes nothing");
  }
  settings.storage = {};
  settings.training = {};
  return settings;
}

}  // namespace

void serve(const NodeConfig& config) {
  prepare_process();
  const StoreSettings& settings = config.store;
  const NodeRank node_rank = settings.node_rank();
  Servers servers(config, settings);
  StopRequest stop;
  const auto end = [&](const Error& reason) { stop.request(reason); };
  const auto ready = [&] {
    if (!stop.was_requested()) servers.announce_ready();
  };
  std::unique_ptr<PeerGate> gate;
  std::unique_ptr<PeerLink> peers;
  std::optional<Relay> relay;
  const auto router = node_rank.is_alone() ? nullptr : own_router(config, servers.address());
  if (!node_rank.is_alone()) {
    gate = make_peer_gate(config.access.tokens.write, config.access.tls);
    peers = make_peer_link(settings);
    relay.emplace(settings, router, [&] { return own_router(config, servers.address()); });
  }
  const auto send = [&](NodeNumber to, std::string message) {
    peers->send(to, std::move(message));
  };
  const std::shared_ptr<Engine> engine = load(config, {send, ready, end});
  CallGatherer calls(*engine);
  KJ_DEFER({
    servers.status_source().close();
    if (gate) gate->stop_listening();
    if (peers) peers->stop();
  });
  if (peers) {
    const auto deliver = [&](NodeNumber from, std::optional<std::string> message) {
      engine->deliver(from, std::move(message));
    };
    peers->start(config.lead_peer, {deliver, [&] { return gate->connect(config.lead_peer); },
                                    log_warning, end, end_process});
    if (settings.leads())
      gate->listen(
          config.lead_peer, [&](int socket) { peers->admit(socket); }, log_warning);
  }
  servers.status_source().open([&](AnyCall call) { engine->submit(std::move(call)); }, router);
  log_start(settings, engine);
  if (node_rank.is_alone()) ready();
  const char* const consequence =
      settings.storage.has_checkpoints()
          ? ""
          : ", which ends its tables: to keep them across a stop, give it --data DIR";
  servers.answer_until_signal(
      {calls, settings, relay ? &*relay : nullptr}, [&] { engine->shut_down(); }, consequence);
  relay.reset();
  const std::optional<Error> unsaved = failure_of([&] { engine->close(); });
  stop.throw_reason();  // Why it had to end matters more.
  if (unsaved) throw Error(*unsaved);
}

void follow(const NodeConfig& config, const std::filesystem::path& path) {
  const StoreSettings settings = follower_settings(config.store, path);
  prepare_process();
  Servers servers(config, settings);
  const NodeContext context{settings, NodeDevices(settings.devices), local_file_system(),
                            log_warning};
  for (const std::string& warning : context.devices.warnings()) log_warning(warning);
  KJ_DEFER(if (context.devices.used_gpus()) gpu::drain());

  StopRequest stop;
  ProgressLine line("loaded");
  const auto ready = [&](const ServedVersion& served) {
    line.clear();
    log_info(concat("node ", quote(settings.node_name), " is at version ", served.lineage.version,
                    ", on ", default_devices(context.devices), ", and follows ",
                    printable(path.string())));
    servers.announce_ready();
  };
  ServingStore serving_store(context);
  servers.status_source().open([&](AnyCall call) { serving_store.submit(std::move(call)); },
                               nullptr);
  KJ_DEFER(servers.status_source().close());
  std::atomic<bool> is_stopping = false;
  const StopDeadline deadline([&] { return is_stopping.load(); },
                              concat("stopped while ", printable(path.string()),
                                     " was being read: that disk is very slow, or hangs"));
  const CheckpointWatcher watcher(
      context, path, serving_store,
      {.on_first_load = [&](const Progress& progress) { line.show(progress.done, progress.total); },
       .ready = ready,
       .inform = log_info,
       .give_up = [&](const Error& reason) { stop.request(reason); }});
  servers.answer_until_signal({serving_store, settings}, [&] {
    is_stopping = true;
    serving_store.shut_down();
  });
  stop.throw_reason();
}

}  // namespace embank
