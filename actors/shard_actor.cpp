#include <caf/actor_system.hpp>
#include <caf/typed_event_based_actor.hpp>

#include "actors/dense_shard.h"
#include "actors/interfaces.h"
#include "actors/shard.h"

namespace embank {
namespace {

template <class Interface, class Machine, class Task>
class ShardShell final : public Interface::base {
 public:
  ShardShell(caf::actor_config& config, std::shared_ptr<Machine> machine)
      : Interface::base(config), machine_(std::move(machine)) {}

  typename Interface::behavior_type make_behavior() override {
    return {[this](const Task& task) {
      if (std::optional<Staged> staged = machine_->handle(task)) {
        this->send(caf::actor_cast<CoordinatorActor>(this->current_sender()), std::move(*staged));
      }
    }};
  }

  void on_exit() override { machine_.reset(); }

 private:
  std::shared_ptr<Machine> machine_;
};

}  // namespace

ShardActor spawn_shard(caf::actor_system& system, const TableSpec& spec) {
  return system.spawn<ShardShell<ShardActor, Shard, ShardTask>>(
      std::make_shared<Shard>(spec, make_host_row_store(spec)));
}

DenseActor spawn_dense_shard(caf::actor_system& system) {
  return system.spawn<ShardShell<DenseActor, DenseShard, DenseTask>>(
      std::make_shared<DenseShard>());
}

}  // namespace embank
