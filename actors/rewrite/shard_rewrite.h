#pragma once

#include "actors/shard/memory_budget.h"
#include "core/cluster/cluster_map.h"
#include "storage/retention/retention.h"

namespace embank {

// One shard's part in a rewrite. Both methods run on the shard's actor, and no change is applied
// between them. Until apply(), it holds the room that it reserved.
class ShardRewrite {
 public:
  virtual ~ShardRewrite() = default;

  // Throws out_of_capacity, and then no row has changed.
  virtual void reserve(const std::shared_ptr<RowStore>& rows) = 0;
  // Changes the rows, or puts another store in their place.
  virtual void apply(std::shared_ptr<RowStore>& rows) = 0;
};

// Memory that a rewrite takes from the node's budget, beyond what the shards are charged already.
class RewriteCharge {
 public:
  // A change that is committed is never refused.
  RewriteCharge(const std::shared_ptr<MemoryBudget>& budget, bool is_committed)
      : budget_(budget), charge_(budget), is_committed_(is_committed) {}

  // Throws out_of_capacity.
  void add(Footprint more);
  void release();

 private:
  std::shared_ptr<MemoryBudget> budget_;
  MemoryCharge charge_;
  Footprint total_;
  bool is_committed_;
};

// How far `after` is above `before`, if at all.
Footprint excess(Footprint after, Footprint before);

// The room for a store's eviction queue to take in that many more rows.
Footprint queue_footprint(const TableSpec& spec, std::size_t rows);

inline bool is_within(PartitionRange range, Id id) {
  return range.first <= partition_of(id) && partition_of(id) < range.end;
}

// These wait for a GPU.
ShardUsage usage_now(RowStore& store);

// Calls visit(page) for all rows of a store, a chunk at a time. A page is valid during that call.
struct RowPage {
  std::span<const Id> ids;
  Columns<float> columns;
  Ages ages;                   // Empty unless the store has retention.
  std::size_t next_index = 0;  // The row indices before this one have been visited.
};
enum class PageColumns : std::uint8_t { none, rows, all };
void for_each_page(RowStore& store, const TableSpec& spec, PageColumns columns,
                   const std::function<void(const RowPage&)>& visit);

// Puts the rows of `from` into `to`, with their first `slots` slots, and frees them as it goes.
// `spec` has their dim and those slots.
void move_rows(RowStore& from, const TableSpec& spec, std::size_t slots, RowStore& to);

}  // namespace embank
