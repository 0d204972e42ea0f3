#include <caf/actor_system.hpp>
#include <caf/send.hpp>
#include <caf/typed_event_based_actor.hpp>

#include "actors/dense_shard.h"
#include "actors/interfaces.h"
#include "actors/shard.h"
#include "gpu/gpus.h"

namespace embank {
namespace {

class ShardShell final : public ShardActor::base {
 public:
  ShardShell(caf::actor_config& config, const TableSpec& spec, Device device)
      : ShardActor::base(config),
        machine_(std::in_place, spec,
                 device == kCpu ? make_host_row_store(spec) : gpu::make_row_store(spec, device),
                 [this] { return mailbox(); }) {}

  behavior_type make_behavior() override {
    return {[this](const ShardTask& task) {
      if (current_sender()) coordinator_ = caf::actor_cast<caf::actor_addr>(current_sender());
      std::optional<Staged> staged = machine_->handle(task);
      if (!staged) return;
      if (const auto coordinator = caf::actor_cast<CoordinatorActor>(coordinator_)) {
        send(coordinator, std::move(*staged));
      }
    }};
  }

  void on_exit() override { machine_.reset(); }

 private:
  std::function<void(FinishedTask)> mailbox() {
    return [self = ShardActor(this)](FinishedTask task) {
      caf::anon_send(self, ShardTask(std::move(task)));
    };
  }

  std::optional<Shard> machine_;
  caf::actor_addr coordinator_;  // Weak: the coordinator holds this shard.
};

class DenseShell final : public DenseActor::base {
 public:
  explicit DenseShell(caf::actor_config& config) : DenseActor::base(config) {}

  behavior_type make_behavior() override {
    return {[this](const DenseTask& task) {
      if (std::optional<Staged> staged = machine_->handle(task)) {
        send(caf::actor_cast<CoordinatorActor>(current_sender()), std::move(*staged));
      }
    }};
  }

  void on_exit() override { machine_.reset(); }

 private:
  std::optional<DenseShard> machine_{std::in_place};
};

}  // namespace

ShardActor spawn_shard(caf::actor_system& system, const TableSpec& spec, Device device) {
  return system.spawn<ShardShell>(spec, device);
}

DenseActor spawn_dense_shard(caf::actor_system& system) {
  return system.spawn<DenseShell>();
}

}  // namespace embank
