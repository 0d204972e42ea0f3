#pragma once

#include "actors/rewrite/table_rewrite.h"

namespace embank {

// Prepares an order on a node's shards, and gives the node's vote. It only says which tasks to send
// and takes their answers, so it works alike live and in a replay.
//
// It holds the room that the shards reserve. Destroying it gives that back.
class Rewriter {
 public:
  // The context must outlive it.
  Rewriter(const NodeContext& context, const RewriteOrder& order);

  // The tasks to send now. There are none while answers are outstanding, or once there is a vote.
  TableRewrite::Tasks next_tasks();
  // False if the answer is not for this order.
  bool on_prepared(const Prepared& prepared);
  const std::optional<RewriteVote>& vote() const { return vote_; }

  // After a vote in favor: makes `task` apply what that shard of the table has prepared.
  void hand_over(TableId table, std::uint32_t shard, SucceedTask& task);

 private:
  enum class Step : std::uint8_t { check, collect, reserve, vote };

  TableRewrite::Tasks take_step();

  Ticket ticket_;
  std::map<TableId, std::unique_ptr<TableRewrite>> tables_;
  Step step_ = Step::check;
  std::size_t unanswered_ = 0;
  std::optional<Error> refusal_;
  std::vector<MovedRows> leaving_;
  std::optional<RewriteVote> vote_;
};

}  // namespace embank
