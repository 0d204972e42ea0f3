#pragma once

#include <memory>

#include "actors/coordinator.h"
#include "actors/node_devices.h"

namespace embank {

// A running store: the actors and their threads. Safe to use from many threads.
class Engine {
 public:
  // Throws if a GPU that the settings name cannot be used.
  explicit Engine(const StoreSettings& settings);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // Waits for the shards to finish their work, and frees the tables.
  ~Engine();

  const NodeDevices& devices() const { return devices_; }

  // The call's `on_done` runs once, on any thread, and possibly before this returns.
  void submit(AnyCall call);

  // Its caller is gone. If the call waits for a round or a version, it is dropped.
  void abandon(CallState& call);

  // Ends the calls that wait for a round or a version. Later calls are refused as unavailable.
  void shut_down();

 private:
  struct Actors;

  void place(Change& change);

  NodeDevices devices_;
  std::atomic<bool> used_gpus_ = false;
  std::unique_ptr<Actors> actors_;
};

}  // namespace embank
