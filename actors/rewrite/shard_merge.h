#pragma once

#include "actors/rewrite/shard_rewrite.h"
#include "actors/shard/loan.h"
#include "core/model/cluster_map.h"

namespace embank {

// Overwrites a shard's rows and slots with those of a draft, as one assign would.
//
// A shard of the draft that no other shard of the table needs is freed as it is read. If it is the
// only one, and this shard is empty, its store is taken over and nothing is copied.
class ShardMerge final : public ShardRewrite {
 public:
  struct Source {
    std::shared_ptr<Loan> loan;
    Device device = kCpu;
    bool is_shared = false;  // It also has rows of partitions that are not this shard's.
  };

  // `spec` is the table's after the merge.
  ShardMerge(TableSpec spec, std::uint64_t clock, PartitionRange partitions, Device device,
             std::vector<Source> sources, const std::shared_ptr<MemoryBudget>& budget,
             bool is_committed)
      : spec_(std::move(spec)),
        clock_(clock),
        partitions_(partitions),
        device_(device),
        sources_(std::move(sources)),
        charge_(budget, is_committed) {}

  void reserve(const std::shared_ptr<RowStore>& rows) override;
  void apply(std::shared_ptr<RowStore>& rows) override;

 private:
  // The ids of a page that are this shard's. The result is valid until the next call.
  Selection own_part(const Source& source, std::span<const Id> ids);
  std::size_t count_absent(RowStore& rows, const Source& source, RowStore& draft);
  void adopt(std::shared_ptr<RowStore>& rows, const std::shared_ptr<RowStore>& draft);
  void overwrite(RowStore& rows, const Source& source, RowStore& draft, bool frees);

  TableSpec spec_;
  std::uint64_t clock_;
  PartitionRange partitions_;
  Device device_;
  std::vector<Source> sources_;
  RewriteCharge charge_;
  RowStore::Reformat adoption_;  // Set if the draft's store is to be taken over.
  std::vector<Id> own_ids_;
  std::vector<std::uint32_t> own_positions_;
};

}  // namespace embank
