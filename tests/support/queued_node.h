#pragma once

#include <list>

#include "actors/coordinator.h"

namespace embank::testing {

// The real coordinator, shards, log and checkpointer of one node in one thread, with a queue for
// each in place of CAF. Each queue keeps its order, and the test chooses which is served next.
class QueuedNode : public Runtime {
 public:
  enum class Actor : std::uint8_t { none, log, checkpointer, shard, coordinator };

  // Throws Error if the files hold no store that it can open. `draw` gives the store's ids.
  QueuedNode(const StoreSettings& settings, std::shared_ptr<FileSystem> files,
             std::function<std::uint64_t()> draw,
             std::function<Clock::time_point()> now = Clock::now);

  const NodeContext& context() const { return context_; }
  Coordinator& coordinator() { return coordinator_.value(); }
  // As it was when the node started.
  const History& first_history() const { return first_history_; }
  // Queues an event for the coordinator.
  void post(std::function<void(Coordinator&)> event);

  // The actors that have a message, but for the stalled ones, are numbered from 0.
  std::size_t busy_actors(Actor stalled = Actor::none) const;
  Actor kind_of(std::size_t actor, Actor stalled = Actor::none);
  void serve(std::size_t actor, Actor stalled = Actor::none);

  MailboxPtr<ShardTask> spawn(std::shared_ptr<Shard> shard) override;
  MailboxPtr<DenseTask> spawn(std::shared_ptr<DenseShard> shard) override;
  MailboxPtr<LogTask> spawn(std::shared_ptr<WalWriter> log) override;
  MailboxPtr<CheckpointerTask> spawn(std::shared_ptr<Checkpointer> checkpointer) override;

 private:
  // For a test that follows what the store goes through.
  virtual void on_reloaded(const History& /*history*/) {}
  virtual void on_sent_to_log(const Decision& /*decision*/) {}

  struct Queue {
    const void* owner = nullptr;
    Actor kind = Actor::none;
    std::list<std::function<void()>> messages;
  };

  void enqueue(const void* owner, Actor kind, std::function<void()> message);
  std::vector<Queue>::iterator find_busy(std::size_t actor, Actor stalled);
  template <class Task, class Machine>
  MailboxPtr<Task> mailbox_for(std::shared_ptr<Machine> machine, Actor kind);
  template <class Machine, class Task>
  void handle(const std::shared_ptr<Machine>& machine, const Task& task);

  NodeContext context_;
  std::function<Clock::time_point()> now_;
  std::shared_ptr<Checkpointer> checkpointer_;
  std::vector<Queue> queues_;  // None is empty.
  bool flush_is_queued_ = false;
  History first_history_;
  std::optional<Coordinator> coordinator_;
};

}  // namespace embank::testing
