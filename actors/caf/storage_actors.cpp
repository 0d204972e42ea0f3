// The actors of the log and of the checkpointer. Both wait for the disk, so each has a thread of
// its own.
#include "actors/caf/supervised_actor.h"

namespace embank {
namespace {

class LogShell final : public SupervisedActor<LogActor> {
 public:
  LogShell(caf::actor_config& config, ActorContext* shared, std::shared_ptr<WalWriter> machine,
           caf::actor_addr coordinator)
      : SupervisedActor(config, *shared, "the log"),
        machine_(std::move(machine)),
        coordinator_(std::move(coordinator)) {}

  behavior_type make_behavior() override {
    return {
        [this](const LogTask& task) { supervised([&] { handle(task); }); },
        [this](caf::flush_atom) {
          flush_is_queued_ = false;
          supervised([&] { tell(coordinator_, machine_->flush()); });
        },
    };
  }

  void on_exit() override { machine_.reset(); }

 private:
  void handle(const LogTask& task) {
    std::optional<Prepared> prepared = machine_->handle(task);
    if (shared_.log_queue.remove(queued_bytes(task))) tell(coordinator_, caf::tick_atom::value);
    if (prepared) tell(coordinator_, std::move(*prepared));
    // It queues behind the tasks that are waiting, and so commits them as a group.
    if (machine_->has_news() && !std::exchange(flush_is_queued_, true)) {
      send(LogActor(this), caf::flush_atom::value);
    }
  }

  std::shared_ptr<WalWriter> machine_;
  caf::actor_addr coordinator_;
  bool flush_is_queued_ = false;
};

class CheckpointShell final : public SupervisedActor<CheckpointActor> {
 public:
  CheckpointShell(caf::actor_config& config, ActorContext* shared,
                  std::shared_ptr<Checkpointer> machine, caf::actor_addr coordinator)
      : SupervisedActor(config, *shared, "the checkpointer"),
        machine_(std::move(machine)),
        coordinator_(std::move(coordinator)) {}

  behavior_type make_behavior() override {
    return {[this](const CheckpointerTask& task) { supervised([&] { handle(task); }); }};
  }

  void on_exit() override { machine_.reset(); }

 private:
  void handle(const CheckpointerTask& task) {
    std::optional<JobNews> news = machine_->handle(task, Clock::now());
    const auto* const piece = std::get_if<SnapshotPiece>(&task);
    if (piece != nullptr && shared_.checkpoint_queue.remove(piece->bytes)) {
      tell(coordinator_, caf::tick_atom::value);
    }
    if (!news) return;
    news->when = Clock::now();
    tell(coordinator_, std::move(*news));
  }

  std::shared_ptr<Checkpointer> machine_;
  caf::actor_addr coordinator_;
};

}  // namespace

LogActor spawn_log(caf::actor_system& system, ActorContext& shared,
                   std::shared_ptr<WalWriter> machine, const caf::actor_addr& coordinator) {
  return system.spawn<LogShell, caf::detached>(&shared, std::move(machine), coordinator);
}

CheckpointActor spawn_checkpointer(caf::actor_system& system, ActorContext& shared,
                                   std::shared_ptr<Checkpointer> machine,
                                   const caf::actor_addr& coordinator) {
  return system.spawn<CheckpointShell, caf::detached>(&shared, std::move(machine), coordinator);
}

}  // namespace embank
