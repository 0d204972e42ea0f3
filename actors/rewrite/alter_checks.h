// An alter must lose no row. These throw the invalid_argument that refuses one that would.
#pragma once

#include "actors/rewrite/shard_rewrite.h"

namespace embank {

// What an alter does to a table.
struct AlterPlan {
  TableSpec from;
  TableSpec to;
  std::uint64_t clock = 0;
  bool is_committed = false;
  bool restarts_slots = false;

  bool moves_rows() const { return partition_bits(from) != partition_bits(to); }
  std::size_t kept_slots() const {
    return restarts_slots ? 0 : count_kept_slots(from.optimizer, to.optimizer);
  }
};

// The rows in each partition of the altered table. It counts nothing unless the cap could evict.
class PartitionSizes {
 public:
  explicit PartitionSizes(const AlterPlan& plan);

  bool is_needed() const { return !sizes_.empty(); }
  void add(std::span<const Id> ids);
  void add(const PartitionSizes& other);
  void check(const TableSpec& to) const;

 private:
  std::uint32_t bits_;
  std::vector<std::uint64_t> sizes_;
};

// Checks a shard's ids, ages and values, and adds its rows to `sizes`. It reads only what the alter
// puts at risk, which is often nothing.
void check_rows(const AlterPlan& plan, RowStore& rows, PartitionSizes& sizes);

}  // namespace embank
