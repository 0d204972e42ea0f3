// Shells make CAF actors of state machines. These are the ones that a coordinator spawns.
#pragma once

#include <caf/actor_system.hpp>
#include <caf/send.hpp>
#include <caf/typed_event_based_actor.hpp>

#include "actors/caf/caller_thread.h"
#include "actors/caf/interfaces.h"
#include "base/poller.h"

namespace embank {

// The base of every actor of a store. CAF would let one that throws end quietly, and leave all who
// wait for it waiting. Here the supervisor hears of it.
template <class Handle>
class SupervisedActor : public Handle::base {
 protected:
  // `name` is for a message, such as "a shard".
  SupervisedActor(caf::actor_config& config, ActorContext& shared, const char* name)
      : Handle::base(config), shared_(shared), name_(name) {
    // For what CAF itself throws on the way to a handler.
    this->set_exception_handler([this](std::exception_ptr& cause) -> caf::error {
      shared_.supervisor.report_death(name_, cause);
      return caf::exit_reason::unhandled_exception;
    });
  }

  // Each handler does its work through this. It is left undone once the store has failed.
  template <class Work>
  void supervised(Work&& work) noexcept {
    if (shared_.supervisor.has_failed()) return;
    try {
      work();
    } catch (...) {
      shared_.supervisor.report_death(name_, std::current_exception());
    }
  }

  ActorContext& shared_;

 private:
  const char* name_;
};

// Owns one state machine, and passes its answers on to the coordinator.
template <class Handle, class Machine>
class WorkerShell : public SupervisedActor<Handle> {
 public:
  WorkerShell(caf::actor_config& config, ActorContext* shared, const char* name,
              std::shared_ptr<Machine> machine, caf::actor_addr coordinator)
      : SupervisedActor<Handle>(config, *shared, name),
        machine_(std::move(machine)),
        coordinator_(std::move(coordinator)) {}

  void on_exit() override { machine_.reset(); }

 protected:
  template <class Message>
  void tell_coordinator(Message message) {
    if (const auto alive = caf::actor_cast<CoordinatorActor>(coordinator_)) {
      this->send(alive, std::move(message));
    }
  }

  // The same, but this thread runs the coordinator if that is idle, and up to `actors` in all.
  template <class Message>
  void run_coordinator(Message message, std::size_t actors = 1) {
    const auto alive = caf::actor_cast<CoordinatorActor>(coordinator_);
    if (!alive) return;
    CallerThread thread(this->system(), actors);
    alive->eq_impl(caf::make_message_id(), nullptr, &thread, std::move(message));
    thread.run();
  }

  std::shared_ptr<Machine> machine_;

 private:
  caf::actor_addr coordinator_;  // Weak, because the coordinator holds this actor.
};

// A table's shard, or the dense parameters. It ends when no one holds its handle.
template <class Handle, class Machine, class Task>
class ShardShell final : public WorkerShell<Handle, Machine> {
 public:
  ShardShell(caf::actor_config& config, ActorContext* shared, const char* name,
             std::shared_ptr<Machine> machine, caf::actor_addr coordinator)
      : WorkerShell<Handle, Machine>(config, shared, name, machine, std::move(coordinator)) {
    if constexpr (std::is_same_v<Machine, Shard>) {
      machine->set_mailbox([this] {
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
    this->machine_.reset();
  }

 private:
  void handle(const Task& task) {
    std::optional<Prepared> prepared = this->machine_->handle(task);
    report_if_broken();
    if (prepared) this->tell_coordinator(std::move(*prepared));
  }

  void report_if_broken() {
    if (!this->machine_->broken() || std::exchange(is_reported_, true)) return;
    this->shared_.supervisor.note_broken(this, *this->machine_->broken());
  }

  bool is_reported_ = false;
};

// The log's thread runs the coordinator on its answers. So a change is written, decided, committed
// and answered with no further thread to wake. It never does so from inside a write, and so a hung
// disk holds up no other actor.
class LogShell final : public WorkerShell<LogActor, WalWriter> {
 public:
  using WorkerShell::WorkerShell;

  behavior_type make_behavior() override {
    return {
        [this](const LogTask& task) { supervised([&] { handle(task); }); },
        [this](caf::flush_atom) {
          flush_is_queued_ = false;
          supervised([&] { flush(); });
        },
    };
  }

 private:
  void handle(const LogTask& task) {
    // Running the coordinator would wake the shards, which could take the core before the write.
    std::optional<Prepared> prepared =
        machine_->handle(task, [this](Prepared early) { tell_coordinator(std::move(early)); });
    if (shared_.log_queue.remove(queued_bytes(task))) tell_coordinator(caf::tick_atom::value);
    constexpr std::size_t kFewActors = 8;
    if (prepared) run_coordinator(std::move(*prepared), is_quick_to_apply(task) ? kFewActors : 1);
    if (!machine_->has_news()) {
      // The decision comes as soon as the shards have voted too.
      if (prepared) decision_poller_.poll([this] { return !mailbox().empty(); });
    } else if (mailbox().empty()) {
      flush();
    } else if (!std::exchange(flush_is_queued_, true)) {
      // The flush queues behind the tasks that are waiting, and so commits them as a group.
      send(LogActor(this), caf::flush_atom::value);
    }
  }

  void flush() { run_coordinator(machine_->flush()); }

  // Whether the shards need less time for this change than a worker needs to wake.
  bool is_quick_to_apply(const LogTask& task) const {
    constexpr std::size_t kMostBytes = std::size_t{64} << 10;
    const Change& change = std::get<LoggedChange>(task).change;
    // A shard may wait for its GPU, and a small push may complete a round of large ones.
    return change.kind() == ChangeKind::push && payload_bytes(change) <= kMostBytes &&
           !shared_.context.devices.used_gpus() &&
           !round_of(change, shared_.context.settings.training);
  }

  Poller decision_poller_;
  bool flush_is_queued_ = false;
};

class CheckpointShell final : public WorkerShell<CheckpointActor, Checkpointer> {
 public:
  using WorkerShell::WorkerShell;

  behavior_type make_behavior() override {
    return {[this](const CheckpointerTask& task) { supervised([&] { handle(task); }); }};
  }

 private:
  void handle(const CheckpointerTask& task) {
    std::optional<JobNews> news = machine_->handle(task, Clock::now());
    const auto* const piece = std::get_if<SnapshotPiece>(&task);
    if (piece != nullptr && shared_.checkpoint_queue.remove(piece->bytes)) {
      tell_coordinator(caf::tick_atom::value);
    }
    if (!news) return;
    news->when = Clock::now();
    tell_coordinator(std::move(*news));
  }
};

}  // namespace embank
