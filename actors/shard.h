#pragma once

#include <map>

#include "actors/tasks.h"
#include "storage/row_store.h"

namespace embank {

// Some partitions of one table. No call throws, and none waits for a GPU that has room.
class Shard {
 public:
  // For rows that work in the background: gives a function by which any thread can send this shard
  // one task. The shard must live for as long as that function does.
  using Mailbox = std::function<std::function<void(FinishedTask)>()>;

  Shard(TableSpec spec, std::unique_ptr<RowStore> rows, Mailbox mailbox = {});

  // Returns what to tell the coordinator, if anything.
  std::optional<Staged> handle(const ShardTask& task);

 private:
  using Answer = std::optional<Staged>;
  using Sequel = std::function<Answer(std::optional<Error> failure)>;

  struct StagedChange {
    ChangeKind kind = ChangeKind::push;
    std::vector<Piece> pieces;
    std::size_t reserved = 0;
  };

  void run(const ReadTask& task);
  void run(const ScanTask& task);
  void run(const UsageTask& task);
  Answer run(const StageTask& task);
  void run(const ApplyTask& task);
  void run(const DiscardTask& task);
  void run(const FenceTask& task);
  Answer run(const FinishedTask& task);

  // Runs `sequel` once the rows have got that far: at once, or on a FinishedTask.
  template <class Then>
  Answer after(RowStore::Until until, Then sequel);
  // Keeps the call open until then.
  template <class Then = void (*)()>
  void hold_open(
      const std::shared_ptr<CallState>& call, RowStore::Until until = RowStore::Until::finished,
      Then finally = [] {});

  void stage(const StageTask& task);
  // `pieces` gets the arrays that the rows are given.
  void apply(const ApplyTask& task, std::vector<Piece>& pieces);
  void check_gradients(const std::vector<Piece>& pieces) const;
  void check_assigned(const Piece& piece) const;
  void check_intact() const;

  TableSpec spec_;
  std::unique_ptr<RowStore> rows_;
  Mailbox mailbox_;
  std::map<Ticket, StagedChange> staged_;
  std::size_t reserved_ = 0;
  std::map<std::uint64_t, Sequel> sequels_;
  std::uint64_t last_sequel_ = 0;
  std::size_t being_applied_ = 0;
  std::optional<Error> broken_;
};

}  // namespace embank
