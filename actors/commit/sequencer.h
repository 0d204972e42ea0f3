#pragma once

#include "actors/commit/retry_records.h"
#include "actors/commit/rounds.h"
#include "actors/commit/table_plan.h"
#include "actors/shard/tasks.h"
#include "storage/wal/log_records.h"

namespace embank {

// A table, or kDenseTable, and one of its shards.
using ShardName = std::pair<TableId, std::uint32_t>;

// Where a change leaves the clock of a table with retention.
struct TableClock {
  std::uint64_t clock = 0;
  std::uint32_t shards_to_tell = 0;  // All of them if rows can expire, since their rows age too.
};

// A table goes on under a new id, with the shards of its predecessor.
struct Succession {
  TableId predecessor = 0;  // A table, or the draft that is published.
  std::shared_ptr<const TableInfo> table;
  bool is_rewrite = false;  // If so, the shards have prepared it: see Rewrite.
};

// One version. Every shard that prepared one of the tickets applies it.
struct Commit {
  Version version = 0;
  ChangeKind kind = ChangeKind::push;
  std::vector<Ticket> tickets;               // In rank order.
  TableSteps steps;                          // For a push, by table id.
  std::shared_ptr<const TableInfo> created;  // A table or a draft.
  std::vector<Succession> successions;
  std::vector<TableId> dropped;  // Tables and drafts, among them the drafts that are merged.
  std::optional<Optimizer> dense_optimizer;  // Set for imported parameters, whose values stay.
  std::map<TableId, TableClock> clocks;

  // Throws invalid_argument if it is a push in which that table takes no step.
  ApplyTask task_for(TableId owner, std::vector<Ticket> prepared) const;
};

// Carry out the commits in order, and then answer the tickets.
struct Decisions {
  std::vector<Commit> commits;
  std::vector<std::pair<Ticket, Outcome>> outcomes;
};

// Orders changes into versions: the one place where a change is committed or aborted. Every
// proposal gets exactly one outcome, at once or, if it joins a round, when that ends.
class Sequencer {
 public:
  Sequencer(std::uint64_t epoch, TrainingSettings settings)
      : settings_(settings), records_(epoch) {}

  const Catalog& catalog() const { return catalog_; }
  ClientId add_client() { return records_.add_client(); }

  void readmit(ClientId client) { records_.readmit(client); }
  void inherit_retries(const Sequencer& replaced) {
    records_.inherit(replaced.records_, catalog_.version);
  }

  // What a checkpoint of this version needs to know, apart from the numbers.
  Manifest manifest() const;
  // To load a checkpoint, call this, and then restore_table() for each table and draft.
  void restore(const Manifest& manifest);
  const TableInfo& restore_table(const StoredTable& stored, TableSpec spec,
                                 const std::vector<Device>& devices, bool shards_asked,
                                 bool is_draft = false);
  // Commits what the log or the lead says was committed. For a push, `proposal` may be empty.
  // Throws invalid_argument if the decision does not follow from the present state.
  Commit replay(const Decision& decision, const Proposal& proposal);
  void replay_abort(const ChangeId& id);

  Decisions propose(Proposal proposal);

  // Answers `ticket` with the outcome of change `id`. If there is none yet, it is aborted for good.
  Decisions resolve(Ticket ticket, const ChangeId& id);

  // Withdraws the pushes whose deadline has passed.
  Decisions expire(Clock::time_point now);

  // Drops the waiting pushes whose every attempt has lost its caller, so that a dead trainer's
  // gradient joins no round. Nothing is recorded: a retry is as good as a first attempt.
  Decisions drop_orphans(const std::function<bool(Ticket)>& caller_is_gone);

  // Answers the waiting pushes whose first attempt `is_outdated` with that error. Nothing is
  // recorded, so their clients can prepare them again.
  Decisions send_back(const std::function<bool(Ticket)>& is_outdated, const Error& error);

  Decisions withdraw_all(const Error& reason);

  // The largest time there is, if no push waits.
  Clock::time_point next_deadline() const { return rounds_.next_deadline(); }
  std::size_t waiting_pushes() const { return rounds_.waiting_pushes(); }

 private:
  void decide(Attempt& attempt);
  void set_rows(const Attempt& attempt);
  void change_tables(const Attempt& attempt);
  void release_pushes_to_lost_tables(const Commit& commit);
  void set_dense(const Attempt& attempt);
  void push(Attempt& attempt);
  void advance_rounds();
  void commit_pushes(std::span<const Attempt> attempts);
  Commit& commit(const Attempt& attempt, Version at_least = 0);

  // These throw the reason to refuse a push.
  std::uint64_t checked_staleness(const Proposal& push) const;
  void check_lr_agrees(const Proposal& push, std::uint32_t rank, const Rounds::Open& round) const;

  double lr_of(const Touch& touch) const;
  std::uint64_t take_step(Catalog::Entry& table, const ChangeId& change);
  void withdraw_if(const auto& reason);
  void announce(const Attempt& attempt, const Outcome& outcome);
  void settle(const Attempt& attempt, const Outcome& outcome);
  Decisions take_decisions();

  TrainingSettings settings_;
  Catalog catalog_;
  RetryRecords records_;
  Rounds rounds_;
  Decisions decisions_;
};

}  // namespace embank
