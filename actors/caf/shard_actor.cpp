#include <caf/send.hpp>

#include "actors/caf/supervised_actor.h"

namespace embank {
namespace {

// What the actors of a table's shard and of the dense parameters have in common.
template <class Handle, class Machine, class Task>
class ShardShell final : public SupervisedActor<Handle> {
 public:
  ShardShell(caf::actor_config& config, ActorContext* shared, const char* name,
             std::shared_ptr<Machine> machine)
      : SupervisedActor<Handle>(config, *shared, name), machine_(std::move(machine)) {
    if constexpr (std::is_same_v<Machine, Shard>) {
      machine_->set_mailbox([this] {
        return [self = Handle(this)](FinishedTask task) {
          caf::anon_send(self, Task(std::move(task)));
        };
      });
    }
    report_if_broken();  // The log was replayed before it had an actor.
  }

  typename Handle::behavior_type make_behavior() override {
    return {[this](const Task& task) { this->supervised([&] { handle(task); }); }};
  }

  void on_exit() override {
    if (is_reported_) this->shared_.supervisor.forget(this);
    machine_.reset();
  }

 private:
  void handle(const Task& task) {
    if (this->current_sender())
      coordinator_ = caf::actor_cast<caf::actor_addr>(this->current_sender());
    std::optional<Prepared> prepared = machine_->handle(task);
    report_if_broken();
    if (prepared) this->tell(coordinator_, std::move(*prepared));
  }

  void report_if_broken() {
    if (!machine_->broken() || std::exchange(is_reported_, true)) return;
    this->shared_.supervisor.note_broken(this, *machine_->broken());
  }

  std::shared_ptr<Machine> machine_;
  caf::actor_addr coordinator_;  // Weak: the coordinator holds this shard.
  bool is_reported_ = false;
};

}  // namespace

// CAF would copy a string literal as an array, so a unary plus makes each name a pointer.
ShardActor spawn_shard(caf::actor_system& system, ActorContext& shared,
                       std::shared_ptr<Shard> machine) {
  return system.spawn<ShardShell<ShardActor, Shard, ShardTask>>(&shared, +"a shard",
                                                                std::move(machine));
}

DenseActor spawn_dense_shard(caf::actor_system& system, ActorContext& shared,
                             std::shared_ptr<DenseShard> machine) {
  return system.spawn<ShardShell<DenseActor, DenseShard, DenseTask>>(
      &shared, +"the shard of dense parameters", std::move(machine));
}

}  // namespace embank
