#include <caf/actor_system.hpp>
#include <caf/send.hpp>
#include <caf/typed_event_based_actor.hpp>

#include "actors/interfaces.h"

namespace embank {
namespace {

class ShardShell final : public ShardActor::base {
 public:
  ShardShell(caf::actor_config& config, std::shared_ptr<Shard> machine)
      : ShardActor::base(config), machine_(std::move(machine)) {
    machine_->set_mailbox([this] { return mailbox(); });
  }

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

  std::shared_ptr<Shard> machine_;
  caf::actor_addr coordinator_;  // Weak: the coordinator holds this shard.
};

class DenseShell final : public DenseActor::base {
 public:
  DenseShell(caf::actor_config& config, std::shared_ptr<DenseShard> machine)
      : DenseActor::base(config), machine_(std::move(machine)) {}

  behavior_type make_behavior() override {
    return {[this](const DenseTask& task) {
      if (std::optional<Staged> staged = machine_->handle(task)) {
        send(caf::actor_cast<CoordinatorActor>(current_sender()), std::move(*staged));
      }
    }};
  }

  void on_exit() override { machine_.reset(); }

 private:
  std::shared_ptr<DenseShard> machine_;
};

}  // namespace

ShardActor spawn_shard(caf::actor_system& system, std::shared_ptr<Shard> machine) {
  return system.spawn<ShardShell>(std::move(machine));
}

DenseActor spawn_dense_shard(caf::actor_system& system, std::shared_ptr<DenseShard> machine) {
  return system.spawn<DenseShell>(std::move(machine));
}

}  // namespace embank
