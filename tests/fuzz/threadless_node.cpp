#include "tests/fuzz/threadless_node.h"

namespace embank::fuzz {

StoreSettings durable_settings() {
  StoreSettings settings;
  settings.storage = {.data_dir = "/data", .checkpoint_dir = "/data/checkpoints", .every = {}};
  return settings;
}

namespace {

// It depends on the files, so that a store that starts again does not draw the same ids.
std::mt19937_64 draws_for(FileSystem& files) {
  return std::mt19937_64(LogFolder(files, "/data/log").newest());
}

}  // namespace

NodeContext context_on(std::shared_ptr<FileSystem> files, const StoreSettings& settings) {
  return {settings, NodeDevices({"cpu"}), files, [](const std::string&) {}, draws_for(*files)};
}

ThreadlessNode::ThreadlessNode(std::shared_ptr<FileSystem> files, const StoreSettings& settings)
    : node_(settings, files, draws_for(*files)) {}

void ThreadlessNode::submit(AnyCall call) {
  Change* const change = request_of<Change>(call);
  if (auto* const create = change != nullptr ? change->as<CreateTable>() : nullptr) {
    create->placement = node_.context().devices.placement(create->spec.device);
  }
  CallState& state = state_of(call);
  state.on_done = [&state, then = std::move(state.on_done)] {
    if (state.error()) require_not_internal(state.error()->what());
    then();
  };
  node_.post([call](Coordinator& coordinator) { coordinator.submit({&call, 1}); });
}

void ThreadlessNode::abandon(CallState& call) {
  call.abandon();
  node_.post([](Coordinator& coordinator) { coordinator.tick(Clock::now()); });
}

bool ThreadlessNode::work() {
  if (node_.busy_actors() == 0) return false;
  while (node_.busy_actors() > 0) must_succeed("a message to an actor", [&] { node_.serve(0); });
  return true;
}

}  // namespace embank::fuzz
