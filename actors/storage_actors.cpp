// Both wait for the disk, so each has a thread of its own.
#include <caf/actor_system.hpp>
#include <caf/typed_event_based_actor.hpp>

#include "actors/interfaces.h"

namespace embank {
namespace {

class LogShell final : public LogActor::base {
 public:
  LogShell(caf::actor_config& config, std::shared_ptr<LogKeeper> machine,
           caf::actor_addr coordinator)
      : LogActor::base(config),
        machine_(std::move(machine)),
        coordinator_(std::move(coordinator)) {}

  behavior_type make_behavior() override {
    return {
        [this](const LogTask& task) {
          if (std::optional<Staged> staged = machine_->handle(task)) tell(std::move(*staged));
          // It queues behind the tasks that are waiting, and so commits them as a group.
          if (machine_->has_news() && !std::exchange(flush_is_queued_, true)) {
            send(LogActor(this), caf::flush_atom::value);
          }
        },
        [this](caf::flush_atom) {
          flush_is_queued_ = false;
          tell(machine_->flush());
        },
    };
  }

  void on_exit() override { machine_.reset(); }

 private:
  template <class Message>
  void tell(Message message) {
    if (const auto coordinator = caf::actor_cast<CoordinatorActor>(coordinator_)) {
      send(coordinator, std::move(message));
    }
  }

  std::shared_ptr<LogKeeper> machine_;
  caf::actor_addr coordinator_;
  bool flush_is_queued_ = false;
};

class CheckpointShell final : public CheckpointActor::base {
 public:
  CheckpointShell(caf::actor_config& config, const Site* site, const StoreState* state,
                  caf::actor_addr coordinator)
      : CheckpointActor::base(config),
        machine_(std::in_place, *site, *state),
        coordinator_(std::move(coordinator)) {}

  behavior_type make_behavior() override {
    return {[this](const CheckpointerTask& task) {
      std::optional<JobNews> news = machine_->handle(task, Clock::now());
      if (!news) return;
      news->when = Clock::now();
      if (const auto coordinator = caf::actor_cast<CoordinatorActor>(coordinator_)) {
        send(coordinator, std::move(*news));
      }
    }};
  }

  void on_exit() override { machine_.reset(); }

 private:
  std::optional<Checkpointer> machine_;
  caf::actor_addr coordinator_;
};

}  // namespace

LogActor spawn_log(caf::actor_system& system, std::shared_ptr<LogKeeper> machine,
                   const caf::actor_addr& coordinator) {
  return system.spawn<LogShell, caf::detached>(std::move(machine), coordinator);
}

CheckpointActor spawn_checkpointer(caf::actor_system& system, const Site& site,
                                   const StoreState& state, const caf::actor_addr& coordinator) {
  return system.spawn<CheckpointShell, caf::detached>(&site, &state, coordinator);
}

}  // namespace embank
