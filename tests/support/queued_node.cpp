#include "tests/support/queued_node.h"

namespace embank::testing {
namespace {

template <class Task>
struct FunctionMailbox final : Mailbox<Task> {
  void send(Task task) override { deliver(std::move(task)); }
  void post(Task task) override { deliver(std::move(task)); }

  std::function<void(Task)> deliver;
};

}  // namespace

QueuedNode::QueuedNode(const StoreSettings& settings, std::shared_ptr<FileSystem> files,
                       std::function<std::uint64_t()> draw, std::function<Clock::time_point()> now)
    : context_{settings, NodeDevices({"cpu"}), std::move(files), [](const std::string&) {},
               std::move(draw)},
      now_(std::move(now)) {
  lock_directories(context_);
  Progress progress;
  StoreState state = open_store(context_, progress);
  first_history_ = state.history;
  coordinator_.emplace(context_, *this, state);
}

void QueuedNode::post(std::function<void(Coordinator&)> event) {
  enqueue(this, Actor::coordinator, [this, event = std::move(event)] { event(coordinator()); });
}

void QueuedNode::enqueue(const void* owner, Actor kind, std::function<void()> message) {
  auto queue = std::ranges::find(queues_, owner, &Queue::owner);
  if (queue == queues_.end()) queue = queues_.insert(queue, {owner, kind});
  queue->messages.push_back(std::move(message));
}

std::size_t QueuedNode::busy_actors(Actor stalled) const {
  return queues_.size() - std::ranges::count(queues_, stalled, &Queue::kind);
}

std::vector<QueuedNode::Queue>::iterator QueuedNode::find_busy(std::size_t actor, Actor stalled) {
  return std::ranges::find_if(
      queues_, [&](const Queue& each) { return each.kind != stalled && actor-- == 0; });
}

QueuedNode::Actor QueuedNode::kind_of(std::size_t actor, Actor stalled) {
  return find_busy(actor, stalled)->kind;
}

void QueuedNode::serve(std::size_t actor, Actor stalled) {
  const auto queue = find_busy(actor, stalled);
  const std::function<void()> message = std::move(queue->messages.front());
  queue->messages.pop_front();
  if (queue->messages.empty()) queues_.erase(queue);
  message();
}

template <class Task, class Machine>
MailboxPtr<Task> QueuedNode::mailbox_for(std::shared_ptr<Machine> machine, Actor kind) {
  const auto mailbox = std::make_shared<FunctionMailbox<Task>>();
  mailbox->deliver = [this, machine, kind](Task task) {
    if constexpr (std::is_same_v<Task, LogTask>) {
      if (const auto* const batch = std::get_if<DecisionBatch>(&task)) {
        for (const auto& decision : *batch) on_sent_to_log(*decision);
      }
    }
    enqueue(machine.get(), kind,
            [this, machine, task = std::move(task)] { this->handle(machine, task); });
  };
  return mailbox;
}

template <class Machine, class Task>
void QueuedNode::handle(const std::shared_ptr<Machine>& machine, const Task& task) {
  if constexpr (std::is_same_v<Machine, Checkpointer>) {
    std::optional<JobNews> news = machine->handle(task, now_());
    if (!news) return;
    news->when = now_();
    if (news->state && !news->failure) on_reloaded(news->state->history);
    post([news](Coordinator& coordinator) { coordinator.on_news(*news); });
  } else if (const std::optional<Prepared> prepared = machine->handle(task)) {
    post([prepared](Coordinator& coordinator) { coordinator.on_prepared(*prepared); });
  }
  if constexpr (std::is_same_v<Machine, WalWriter>) {
    if (!machine->has_news() || std::exchange(flush_is_queued_, true)) return;
    enqueue(machine.get(), Actor::log, [this, machine] {
      flush_is_queued_ = false;
      post(
          [logged = machine->flush()](Coordinator& coordinator) { coordinator.on_logged(logged); });
    });
  }
}

MailboxPtr<ShardTask> QueuedNode::spawn(std::shared_ptr<Shard> shard) {
  return mailbox_for<ShardTask>(std::move(shard), Actor::shard);
}

MailboxPtr<DenseTask> QueuedNode::spawn(std::shared_ptr<DenseShard> shard) {
  return mailbox_for<DenseTask>(std::move(shard), Actor::shard);
}

MailboxPtr<LogTask> QueuedNode::spawn(std::shared_ptr<WalWriter> log) {
  return mailbox_for<LogTask>(std::move(log), Actor::log);
}

MailboxPtr<CheckpointerTask> QueuedNode::spawn(std::shared_ptr<Checkpointer> checkpointer) {
  // The snapshots that it holds refer to its mailbox, which therefore must not own it.
  checkpointer_ = std::move(checkpointer);
  const std::shared_ptr<Checkpointer> unowned(std::shared_ptr<void>(), checkpointer_.get());
  return mailbox_for<CheckpointerTask>(unowned, Actor::checkpointer);
}

}  // namespace embank::testing
