#include "actors/rewrite/shard_merge.h"
#include "actors/rewrite/table_rewrite.h"

namespace embank {
namespace {

class TableMerge final : public TableRewrite {
 public:
  TableMerge(const NodeContext& context, const Rewrite& rewrite, const RewriteOrder& order)
      : TableRewrite(rewrite, order.ticket),
        context_(context),
        to_(rewrite.to),
        draft_(rewrite.draft.value()),
        restarts_slots_(rewrite.restarts_slots),
        is_committed_(order.is_committed) {}

  Tasks check() override { return {}; }

  Tasks collect() override {
    Tasks tasks;
    for (std::uint32_t shard = 0; shard < draft_.devices.size(); ++shard) {
      const LendTask task{ticket_, loans_.emplace_back(std::make_shared<Loan>())};
      tasks.push_back({draft_.id, shard, task});
    }
    return tasks;
  }

  Tasks reserve(std::vector<MovedRows>& /*leaving*/) override {
    Tasks tasks;
    for (std::uint32_t own = 0; own < to_.devices.size(); ++own) {
      std::vector<ShardMerge::Source> sources;
      Generation generation = 0;
      for (std::uint32_t shard = 0; shard < loans_.size(); ++shard) {
        if (!borrows(own, shard)) continue;
        sources.push_back({loans_[shard], draft_.devices[shard], is_shared(own, shard)});
        // This never changes once the rows are lent, so it needs no lock.
        generation = std::max(generation, loans_[shard]->generation);
      }
      std::shared_ptr<RowStore> blank;
      if (restarts_slots_) blank = values_of(context_.make_rows(to_.spec, to_.devices[own]));
      tasks.push_back(
          add_part(std::make_shared<ShardMerge>(to_.spec, to_.clock, partitions(to_, own),
                                                to_.devices[own], std::move(sources),
                                                std::move(blank), context_.memory, is_committed_),
                   generation));
    }
    return tasks;
  }

 private:
  PartitionRange partitions(const TableInfo& table, std::uint32_t shard) const {
    return context_.settings.cluster.partitions_of(context_.settings.node, table.spec, shard);
  }

  // A table with few partitions has shards that hold none.
  bool borrows(std::uint32_t own, std::uint32_t of_draft) const {
    const PartitionRange one = partitions(to_, own);
    const PartitionRange other = partitions(draft_, of_draft);
    return std::max(one.first, other.first) < std::min(one.end, other.end);
  }

  bool is_shared(std::uint32_t own, std::uint32_t of_draft) const {
    const PartitionRange taken = partitions(to_, own);
    const PartitionRange lent = partitions(draft_, of_draft);
    return lent.first < taken.first || taken.end < lent.end;
  }

  const NodeContext& context_;
  TableInfo to_;
  TableInfo draft_;
  bool restarts_slots_;
  bool is_committed_;
  std::vector<std::shared_ptr<Loan>> loans_;  // One for each shard of the draft.
};

}  // namespace

std::unique_ptr<TableRewrite> make_merge(const NodeContext& context, const Rewrite& rewrite,
                                         const RewriteOrder& order) {
  return std::make_unique<TableMerge>(context, rewrite, order);
}

}  // namespace embank
