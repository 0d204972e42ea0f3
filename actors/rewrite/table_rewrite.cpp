#include "actors/rewrite/table_rewrite.h"

namespace embank {

AddressedTask TableRewrite::task_for(
    std::uint32_t shard, std::function<void(const std::shared_ptr<RowStore>&)> work) const {
  auto naming_table = [name = name_,
                       work = std::move(work)](const std::shared_ptr<RowStore>& rows) {
    const std::optional<Error> failure = failure_of([&] { work(rows); });
    if (!failure) return;
    if (failure->kind() != ErrorKind::out_of_capacity) throw Error(*failure);
    throw Error(failure->kind(), concat("table ", quote(name), ": ", failure->what()));
  };
  return {table_, shard, RewriteTask{ticket_, std::move(naming_table)}};
}

AddressedTask TableRewrite::add_part(std::shared_ptr<ShardRewrite> part, Generation generation) {
  parts_.emplace_back(part, generation);
  return task_for(static_cast<std::uint32_t>(parts_.size() - 1),
                  [part](const std::shared_ptr<RowStore>& rows) { part->reserve(rows); });
}

void TableRewrite::hand_over(std::uint32_t shard, SucceedTask& task) {
  task.generation = parts_.at(shard).second;
  task.rewrite = [part = std::move(parts_[shard].first)](std::shared_ptr<RowStore>& rows) {
    part->apply(rows);
  };
}

}  // namespace embank
