#pragma once

#include "actors/rewrite/row_moves.h"

namespace embank {

// Brings a shard's rows, slots and retention under another spec.
//
// Records are rewritten in place, if at all. The rows go to a new store instead if their device
// changes, if they are on a GPU and their records change, or if most of them leave the shard.
class ShardAlter final : public ShardRewrite {
 public:
  // Empty stores of the two specs, each on its device. They also tell what any number of rows
  // takes.
  struct Blanks {
    std::shared_ptr<RowStore> from;
    std::shared_ptr<RowStore> to;
    bool is_same_device = true;
  };

  ShardAlter(std::shared_ptr<const AlterPlan> plan, Blanks blanks, Departures departures,
             std::vector<Delivery> deliveries, const std::shared_ptr<MemoryBudget>& budget)
      : plan_(std::move(plan)),
        blanks_(std::move(blanks)),
        departures_(std::move(departures)),
        deliveries_(std::move(deliveries)),
        charge_(budget, plan_->is_committed) {}

  void reserve(const std::shared_ptr<RowStore>& rows) override;
  void apply(std::shared_ptr<RowStore>& rows) override;

 private:
  Growth count_arriving() const;
  Footprint growth_in_place(const ShardUsage& now, std::size_t row_indices) const;
  Footprint growth_by_copy(const ShardUsage& now) const;
  bool changes_rules() const;
  std::shared_ptr<RowStore> convert(std::shared_ptr<RowStore> values);
  std::shared_ptr<RowStore> add_retention(const std::shared_ptr<RowStore>& values);

  std::shared_ptr<const AlterPlan> plan_;
  Blanks blanks_;
  Departures departures_;
  std::vector<Delivery> deliveries_;
  RewriteCharge charge_;
  RowStore::Reformat reformat_;  // None if the rows are to be copied.
};

}  // namespace embank
