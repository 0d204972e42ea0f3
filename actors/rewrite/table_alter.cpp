#include "actors/rewrite/shard_alter.h"
#include "actors/rewrite/table_rewrite.h"

namespace embank {
namespace {

class TableAlter final : public TableRewrite {
 public:
  TableAlter(const NodeContext& context, const Rewrite& rewrite, const RewriteOrder& order)
      : TableRewrite(rewrite, order.ticket),
        context_(context),
        plan_(std::make_shared<const AlterPlan>(AlterPlan{rewrite.from.spec, rewrite.to.spec,
                                                          rewrite.to.clock, order.is_committed,
                                                          rewrite.restarts_slots})),
        from_devices_(rewrite.from.devices),
        to_devices_(rewrite.to.devices),
        moves_(std::make_shared<RowMoves>(plan_, context.settings.cluster, context.settings.node,
                                          context.memory)),
        outgoing_(std::make_shared<std::vector<RowMoves::Outgoing>>(shards())),
        deliveries_(shards()) {
    if (!order.arrivals.empty() && !plan_->moves_rows())
      throw table_error(name_, "another node sent rows, although none change partitions");
    for (const MovedRows& moved : order.arrivals) moves_->route(moved, deliveries_);
  }

  Tasks check() override {
    if (plan_->is_committed) return {};
    Tasks tasks;
    for (std::uint32_t shard = 0; shard < shards(); ++shard) {
      const auto sizes = sizes_.emplace_back(std::make_shared<PartitionSizes>(*plan_));
      tasks.push_back(task_for(
          shard, [plan = plan_, sizes](const auto& rows) { check_rows(*plan, *rows, *sizes); }));
    }
    return tasks;
  }

  Tasks collect() override {
    if (!plan_->is_committed) check_cap();
    if (!plan_->moves_rows()) return {};
    Tasks tasks;
    for (std::uint32_t shard = 0; shard < shards(); ++shard) {
      tasks.push_back(task_for(shard, [moves = moves_, all = outgoing_, shard](const auto& rows) {
        (*all)[shard] = moves->collect(*rows, shard);
      }));
    }
    return tasks;
  }

  Tasks reserve(std::vector<MovedRows>& leaving) override {
    for (RowMoves::Outgoing& outgoing : *outgoing_) {
      std::ranges::move(outgoing.leaving, std::back_inserter(leaving));
      for (std::size_t shard = 0; shard < outgoing.deliveries.size(); ++shard)
        std::ranges::move(outgoing.deliveries[shard], std::back_inserter(deliveries_[shard]));
    }
    Tasks tasks;
    for (std::uint32_t shard = 0; shard < shards(); ++shard) {
      const Device from = from_devices_[shard];
      const Device to = to_devices_.at(shard);
      ShardAlter::Blanks blanks{context_.make_rows(plan_->from, from),
                                context_.make_rows(plan_->to, to), from == to};
      tasks.push_back(add_part(std::make_shared<ShardAlter>(
          plan_, std::move(blanks), std::move((*outgoing_)[shard].departures),
          std::move(deliveries_[shard]), context_.memory)));
    }
    return tasks;
  }

 private:
  std::size_t shards() const { return from_devices_.size(); }

  // A new partition may gather rows from several shards, and from other nodes.
  void check_cap() {
    PartitionSizes total(*plan_);
    for (const auto& sizes : std::exchange(sizes_, {})) total.add(*sizes);
    for (const std::vector<Delivery>& of_shard : deliveries_) {
      for (const Delivery& each : of_shard) total.add(each.rows.ids);
    }
    total.check(plan_->to);
  }

  const NodeContext& context_;
  std::shared_ptr<const AlterPlan> plan_;
  std::vector<Device> from_devices_;
  std::vector<Device> to_devices_;
  std::shared_ptr<RowMoves> moves_;
  // Each shard fills in its own element of these two.
  std::vector<std::shared_ptr<PartitionSizes>> sizes_;
  std::shared_ptr<std::vector<RowMoves::Outgoing>> outgoing_;
  RowMoves::Deliveries deliveries_;
};

}  // namespace

std::unique_ptr<TableRewrite> make_alter(const NodeContext& context, const Rewrite& rewrite,
                                         const RewriteOrder& order) {
  return std::make_unique<TableAlter>(context, rewrite, order);
}

}  // namespace embank
