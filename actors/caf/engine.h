#pragma once

#include <memory>

#include "actors/caf/supervisor.h"
#include "actors/call.h"
#include "actors/reply_sizes.h"
#include "actors/shard/node_devices.h"
#include "base/progress.h"

namespace embank {

class FileSystem;
struct ActorContext;

// How a node of a cluster reaches beyond its engine: see the methods of these names in Runtime.
// They are called on any thread, and must not wait.
struct ClusterHooks {
  std::function<void(NodeNumber to, std::string message)> send;
  std::function<void()> ready;
  std::function<void(const Error& reason)> stop;
};

struct EngineOptions {
  std::shared_ptr<FileSystem> files;  // Default: the machine's.
  // Called on any thread, at any time. Default: standard error.
  std::function<void(const std::string&)> warn;
  // Called now and then, on any thread, while the store is loaded. What it throws ends the start.
  std::function<void(const Progress&)> on_progress;
  ClusterHooks cluster;
  // An actor has died, or close() has given up on a disk. The hooks above may still be called.
  Supervisor::OnFailure on_failure;
};

// A running store: the actors and their threads. Safe to use from many threads.
class Engine {
 public:
  // Loads what the settings' directories hold. Throws if they are damaged or in use, or if a GPU
  // that the settings name cannot be used.
  explicit Engine(const StoreSettings& settings, EngineOptions options = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // Closes, waits for the shards to finish their work, and frees the tables and directories.
  // Whatever a hung disk holds up is left to a thread in the background.
  ~Engine();

  const NodeDevices& devices() const;

  // Once it has failed, new calls are refused, and those in progress may never be done.
  const Supervisor& supervisor() const;

  // The call's `on_done` runs once, on any thread, and possibly before this returns.
  void submit(AnyCall call);
  // Submits in this order. Commit requests that come together are logged and replicated together.
  void submit(std::vector<AnyCall> calls);

  // Passes on a message from another node, or a change of the link to it. See PeerEvent.
  void deliver(NodeNumber from, std::optional<std::string> message);

  const ReplySizes& reply_sizes() const;

  // Says that the caller is gone. If the call waits for a round or a version, it is dropped.
  void abandon(CallState& call);

  // Ends the calls that wait for a round or a version. Later calls are refused as unavailable.
  void shut_down();

  // Shuts down, and writes a last checkpoint if anything has changed. Throws if that fails and
  // no log holds the changes, or if the store has failed. It waits for as long as the disk makes
  // progress. `patience` is how late one operation on a file may be: at least 5 seconds, and by
  // default 30.
  void close(std::optional<std::chrono::duration<double>> patience = std::nullopt);

 private:
  struct Actors;

  // False if the call has been refused.
  bool prepare(const AnyCall& call) const;
  void write_last_checkpoint();

  std::shared_ptr<ActorContext> shared_;
  std::atomic<bool> closed_ = false;
  std::atomic<Clock::duration> patience_;
  std::unique_ptr<Actors> actors_;
};

}  // namespace embank
