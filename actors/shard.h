#pragma once

#include <map>

#include "actors/tasks.h"
#include "storage/row_store.h"

namespace embank {

// Some partitions of one table. No call throws.
class Shard {
 public:
  Shard(TableSpec spec, std::unique_ptr<RowStore> rows);

  // Returns what to tell the coordinator, if anything.
  std::optional<Staged> handle(const ShardTask& task);

 private:
  struct StagedChange {
    ChangeKind kind = ChangeKind::push;
    std::vector<Piece> pieces;
    std::size_t reserved = 0;
  };

  void run(const ReadTask& task);
  void run(const ScanTask& task);
  void run(const UsageTask& task);
  Staged run(const StageTask& task);
  void run(const ApplyTask& task);
  void run(const DiscardTask& task);
  static void run(const FenceTask& task) { task.call->finish_part(); }

  void stage(const StageTask& task);
  void apply(const ApplyTask& task);
  void check_gradients(const std::vector<Piece>& pieces) const;
  void check_assigned(const Piece& piece) const;
  void check_intact() const;

  TableSpec spec_;
  std::unique_ptr<RowStore> rows_;
  std::map<Ticket, StagedChange> staged_;
  std::size_t reserved_ = 0;
  std::optional<Error> broken_;
};

}  // namespace embank
