#pragma once

#include "actors/node_context.h"
#include "actors/rewrite/shard_rewrite.h"
#include "actors/shard/rewrite.h"

namespace embank {

// A task, and the shard that it is for.
struct AddressedTask {
  TableId table = 0;
  std::uint32_t shard = 0;
  ShardTask task;
};

// One rewrite, on all of a node's shards of its table. It is prepared in three steps, each of which
// gives tasks for the shards or throws a refusal. A step begins once all tasks of the one before
// have succeeded. Tasks own what they use, so this object may go while they are queued.
class TableRewrite {
 public:
  using Tasks = std::vector<AddressedTask>;

  virtual ~TableRewrite() = default;

  // Finds out whether rows would be lost.
  virtual Tasks check() = 0;
  // Gets hold of the rows that change shards.
  virtual Tasks collect() = 0;
  // Makes room. It adds the rows that other nodes are to hold to `leaving`.
  virtual Tasks reserve(std::vector<MovedRows>& leaving) = 0;

  // Hands a shard's prepared part over to the task that gives the table its new id.
  void hand_over(std::uint32_t shard, SucceedTask& task);

 protected:
  TableRewrite(const Rewrite& rewrite, Ticket ticket)
      : table_(rewrite.from.id), name_(rewrite.to.spec.name), ticket_(ticket) {}

  AddressedTask task_for(std::uint32_t shard,
                         std::function<void(const std::shared_ptr<RowStore>&)> work) const;
  // Call this for each shard in turn. It gives the task that reserves the part's room.
  AddressedTask add_part(std::shared_ptr<ShardRewrite> part, Generation generation = 0);

  TableId table_;
  std::string name_;
  Ticket ticket_;

 private:
  std::vector<std::pair<std::shared_ptr<ShardRewrite>, Generation>> parts_;
};

// The context must outlive the result.
std::unique_ptr<TableRewrite> make_alter(const NodeContext& context, const Rewrite& rewrite,
                                         const RewriteOrder& order);
std::unique_ptr<TableRewrite> make_merge(const NodeContext& context, const Rewrite& rewrite,
                                         const RewriteOrder& order);

}  // namespace embank
