#pragma once

#include "actors/rewrite/shard_rewrite.h"
#include "actors/shard/loan.h"
#include "core/cluster/cluster_map.h"

namespace embank {

// Overwrites a shard's rows and slots with those of a draft, as one assign would.
//
// A draft on the host is freed as it is read. If this shard is empty, and one of the draft's has
// just its partitions and device, that one's store is taken over and nothing is copied.
class ShardMerge final : public ShardRewrite {
 public:
  struct Source {
    std::shared_ptr<Loan> loan;
    Device device = kCpu;
    bool is_shared = false;  // It also has rows of partitions that are not this shard's.
    Loan::Share share;       // Set by reserve(), if it is shared and on the host.
  };

  // `spec` is the table's after the merge. If that gives it other slots, `blank` is an empty store
  // of such values, to which the shard's own rows are copied first.
  ShardMerge(TableSpec spec, std::uint64_t clock, PartitionRange partitions, Device device,
             std::vector<Source> sources, std::shared_ptr<RowStore> blank,
             const std::shared_ptr<MemoryBudget>& budget, bool is_committed)
      : spec_(std::move(spec)),
        clock_(clock),
        partitions_(partitions),
        device_(device),
        sources_(std::move(sources)),
        blank_(std::move(blank)),
        budget_(budget),
        charge_(budget, is_committed) {}

  void reserve(const std::shared_ptr<RowStore>& rows) override;
  void apply(std::shared_ptr<RowStore>& rows) override;

 private:
  void move_to_blank(std::shared_ptr<RowStore>& rows);
  void adopt(std::shared_ptr<RowStore>& rows, const std::shared_ptr<RowStore>& draft);
  void split(Loan& loan) const;
  void overwrite(RowStore& rows, RowStore& draft, bool frees) const;

  TableSpec spec_;
  std::uint64_t clock_;
  PartitionRange partitions_;
  Device device_;
  std::vector<Source> sources_;
  std::shared_ptr<RowStore> blank_;
  std::shared_ptr<MemoryBudget> budget_;
  RewriteCharge charge_;
  RowStore::Reformat adoption_;  // Set if the draft's store is to be taken over.
};

}  // namespace embank
