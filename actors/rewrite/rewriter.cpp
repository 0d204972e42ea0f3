#include "actors/rewrite/rewriter.h"

#include "base/assert.h"

namespace embank {

Rewriter::Rewriter(const NodeContext& context, const RewriteOrder& order) : ticket_(order.ticket) {
  refusal_ = failure_of([&] {
    for (const Rewrite& rewrite : order.rewrites)
      tables_[rewrite.from.id] = (rewrite.draft ? make_merge : make_alter)(context, rewrite, order);
  });
}

TableRewrite::Tasks Rewriter::next_tasks() {
  if (unanswered_ > 0 || vote_) return {};
  while (!refusal_ && step_ != Step::vote) {
    TableRewrite::Tasks tasks;
    refusal_ = failure_of([&] { tasks = take_step(); });
    unanswered_ = tasks.size();
    if (unanswered_ > 0) return tasks;
  }
  if (refusal_) {
    tables_.clear();
    leaving_.clear();
  }
  vote_ = {refusal_, std::move(leaving_)};
  return {};
}

TableRewrite::Tasks Rewriter::take_step() {
  const Step step = std::exchange(step_, static_cast<Step>(static_cast<int>(step_) + 1));
  TableRewrite::Tasks tasks;
  for (const auto& [id, table] : tables_) {
    TableRewrite::Tasks more = step == Step::check     ? table->check()
                               : step == Step::collect ? table->collect()
                                                       : table->reserve(leaving_);
    std::ranges::move(more, std::back_inserter(tasks));
  }
  return tasks;
}

bool Rewriter::on_prepared(const Prepared& prepared) {
  if (prepared.ticket != ticket_ || unanswered_ == 0) return false;
  --unanswered_;
  if (!refusal_) refusal_ = prepared.refusal;
  return true;
}

void Rewriter::hand_over(TableId table, std::uint32_t shard, SucceedTask& task) {
  EMBANK_ASSERT(vote_ && !vote_->refusal);
  tables_.at(table)->hand_over(shard, task);
}

}  // namespace embank
