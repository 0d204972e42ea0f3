#pragma once

#include <map>

#include "actors/shard/removed_ids.h"
#include "actors/shard/reservations.h"

namespace embank {

// Some partitions of one table, and the changes that are prepared for them. It handles one task at
// a time, in order. No call throws, and hardly any waits for a GPU that has room.
class Shard {
 public:
  // For rows that work in the background: gives a function by which any thread can send this shard
  // one task. The shard must live for as long as that function does.
  using Mailbox = std::function<std::function<void(FinishedTask)>()>;

  // The generation given to rows that were loaded from a checkpoint.
  static constexpr Generation kLoadedGeneration = 1;

  // With `has_checkpoints`, any rows that are there must have kLoadedGeneration.
  Shard(TableSpec spec, std::unique_ptr<RowStore> rows, bool has_checkpoints = false,
        std::shared_ptr<MemoryBudget> budget = nullptr);

  // Until the shard has a mailbox, it waits for its rows on the calling thread.
  void set_mailbox(Mailbox mailbox) { mailbox_ = std::move(mailbox); }

  // The version of the last change that it was given.
  Version applied() const { return applied_; }

  // Set once it has missed a change. It then refuses all calls.
  const std::optional<Error>& broken() const { return broken_; }

  // Returns what to tell the coordinator, if anything.
  std::optional<Prepared> handle(const ShardTask& task);

 private:
  using Answer = std::optional<Prepared>;
  using Continuation = std::function<Answer(std::optional<Error> failure)>;

  struct PreparedChange {
    ChangeKind kind = ChangeKind::push;
    std::vector<Piece> pieces;
  };

  struct Drain {
    std::shared_ptr<Snapshot> snapshot;
    std::size_t source = 0;
    Generations wanted;
    std::size_t next = 0;  // The row indices from here to `end` have not been sent.
    std::size_t end = 0;
    Version applied = 0;
    std::uint64_t clock = 0;
    bool finished = false;
    bool is_of_predecessor = false;  // The table has had a new id since the marker.
    bool has_lost_rows = false;      // They were rewritten before all had been sent.
  };

  void run(const ReadTask& task);
  void run(const ScanTask& task);
  void run(const UsageTask& task);
  Answer run(const PrepareTask& task);
  void run(const ApplyTask& task);
  void run(const DiscardTask& task);
  void run(const FenceTask& task);
  Answer run(const FinishedTask& task);
  void run(const MarkTask& task);
  void run(const DrainTask& task);
  void run(const SettleTask& task);
  Answer run(const RewriteTask& task);
  Answer run(const LendTask& task);
  void run(const SucceedTask& task);

  Answer dispatch(const ShardTask& task);
  Answer dispatch_while_lent(const ShardTask& task);
  void free_expired_rows();
  void abandon_drain();

  // Runs `continuation` once the rows have reached `until`: at once, or on a FinishedTask.
  template <class Then>
  Answer after(RowStore::Until until, Then continuation);
  // Keeps the call unanswered until the rows have got that far.
  template <class Then = void (*)()>
  void hold_open(
      const std::shared_ptr<CallState>& call, RowStore::Until until = RowStore::Until::finished,
      Then finally = [] {});

  void prepare(const PrepareTask& task);
  // `pieces` receives the arrays that must stay alive until the rows have finished with them.
  void apply(const ApplyTask& task, std::vector<Piece>& pieces);
  void apply(ChangeKind kind, const Piece& piece, const UpdateRule& rule);
  void listen_to_rows();
  void note_removed(std::span<const Id> ids);
  void check_gradients(const std::vector<Piece>& pieces) const;

  void break_on(const std::optional<Error>& failure);
  void check_intact() const;

  template <class Fill>
  void send_rows(SnapshotPiece piece, std::size_t room, Fill fill);
  void save_before_change(const Piece& piece, bool is_distinct);

  TableSpec spec_;
  std::shared_ptr<RowStore> rows_;
  Mailbox mailbox_;
  std::map<Ticket, PreparedChange> prepared_;
  Reservations reservations_;
  std::map<std::uint64_t, Continuation> continuations_;
  std::uint64_t last_token_ = 0;
  std::size_t being_applied_ = 0;
  std::shared_ptr<Loan> loan_;
  std::optional<Error> broken_;
  Version applied_ = 0;

  bool has_checkpoints_;
  Generation generation_ = kLoadedGeneration + 1;
  Generation published_generation_ = kLoadedGeneration;
  RemovedIds removed_;
  std::optional<Drain> drain_;
};

template <class Then>
Shard::Answer Shard::after(RowStore::Until until, Then continuation) {
  if (!rows_->works_in_background() || !mailbox_) return continuation(wait_for(*rows_, until));
  continuations_[++last_token_] = std::move(continuation);
  rows_->when_done(until, [token = last_token_, send = mailbox_()](std::optional<Error> failure) {
    send({token, std::move(failure)});
  });
  return std::nullopt;
}

}  // namespace embank
