#pragma once

#include <unordered_map>

#include "actors/commit/change_plan.h"
#include "actors/durability/checkpoint_writer.h"
#include "actors/mailbox.h"
#include "actors/node_context.h"
#include "actors/rewrite/rewriter.h"
#include "actors/shard/dense_shard.h"

namespace embank {

class Runtime;

// The tickets of one commit that each shard has prepared, in rank order.
using TicketsByShard = std::map<ShardName, std::vector<Ticket>>;

// All the shards of a node, and the one place where a commit is applied to them.
//
// While a store is loaded and its log replayed, each task runs at once on the caller's thread, and
// a shard's refusal is thrown. After start(), each shard is an actor, and tasks are queued to it.
class ShardSet {
 public:
  // It begins with empty dense parameters. The context must outlive it.
  explicit ShardSet(const NodeContext& context)
      : context_(&context), dense_{std::make_shared<DenseShard>()} {}

  // These two are for loading a checkpoint.
  void add_table(TableId table, std::vector<std::shared_ptr<Shard>> shards);
  DenseShard& dense() { return *dense_.machine; }

  void start(Runtime& runtime);
  // Lets all shards go, so that their memory is free for a reload.
  void clear();

  void prepare(ChangePlan plan);

  // Begins to prepare the order, in place of any earlier one. Before start(), it also ends here.
  void prepare(const RewriteOrder& order);
  // Takes a shard's answer, and says whether it was about the order.
  bool on_prepared(const Prepared& prepared);
  // Set once the order is prepared or refused, and until it is applied or discarded.
  const std::optional<RewriteVote>& rewrite_vote() const;
  // Gives back what the order has reserved. It does nothing if there is none.
  void discard_rewrites() { rewriter_.reset(); }

  // The commit's rewrites must be those of the order that is prepared.
  void apply(const Commit& commit, TicketsByShard prepared);

  // For a task that finishes a part of the call, which this adds.
  void send_for(CallState& call, TableId table, std::uint32_t shard, ShardTask task);
  void send_for(CallState& call, DenseTask task);

  void send(ShardName shard, ShardTask task) {
    tables_.at(shard.first).at(shard.second).send(std::move(task));
  }
  // Does nothing for a table that has been dropped, since its shards took their state along.
  void discard(ShardName shard, Ticket ticket);

  // Queues a checkpoint's marker to the shard, and lets the checkpointer reach it through `source`.
  void mark(ShardName shard, const MarkTask& marker, BeginTask::Source& source);
  // Tells all shards that the checkpoint is over, whatever ids their tables have by now.
  void settle(bool published);

 private:
  template <class Machine, class Task>
  struct Entry {
    std::shared_ptr<Machine> machine;  // Until start().
    MailboxPtr<Task> mailbox;          // From then on.
    Version applied = 0;               // The last commit that it was sent.

    // Before start(), this gives the shard's answer.
    std::optional<Prepared> hand(Task&& task) {
      if (!mailbox) return machine->handle(task);
      mailbox->send(std::move(task));
      return std::nullopt;
    }

    void send(Task task) {
      const std::optional<Prepared> prepared = hand(std::move(task));
      if (prepared && prepared->refusal) throw Error(*prepared->refusal);
    }
  };

  void change_tables(const Commit& commit);
  void succeed(const Succession& succession);
  void advance_rewriter();
  template <class Machine, class Task>
  void spawn(Entry<Machine, Task>& entry);

  const NodeContext* context_;
  Runtime* runtime_ = nullptr;
  std::optional<Rewriter> rewriter_;
  std::unordered_map<TableId, std::vector<Entry<Shard, ShardTask>>> tables_;
  Entry<DenseShard, DenseTask> dense_;
};

}  // namespace embank
