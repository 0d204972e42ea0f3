#pragma once

#include <deque>

#include "actors/commit/retry_records.h"
#include "actors/commit/table_plan.h"
#include "actors/shard/tasks.h"
#include "storage/wal/log_records.h"

namespace embank {

struct Touch {
  TableRef table;
  StepOptions step;
};

// What the sequencer needs to know of a prepared change. It does not grow with the rows.
struct Proposal {
  Ticket ticket = 0;
  ChangeId id;
  ChangeKind kind = ChangeKind::push;
  Clock::time_point deadline = Clock::time_point::max();
  std::optional<Error> refusal;   // A part was refused, so the change is to be aborted.
  std::optional<Error> unlogged;  // The log has no room: abort it, if it would take a version.
  // A refusal of this attempt alone. Nothing is recorded, so the client can send the change again.
  std::optional<Error> unrecorded;
  std::vector<Touch> touches;
  std::optional<std::uint32_t> rank;
  std::optional<std::uint64_t> steps;
  std::shared_ptr<const Operation> operation;  // If it changes tables, or is an init_dense.
  std::vector<DenseShape> dense;
};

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
// proposal gets exactly one outcome, at once or, in sync mode, when its round ends.
class Sequencer {
 public:
  // How many pushes of one rank may wait for their rounds.
  static constexpr std::size_t kMaxWaitingPerRank = 64;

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
  Clock::time_point next_deadline() const;
  std::size_t waiting_pushes() const;

 private:
  struct Attempt {
    Proposal proposal;
    std::vector<Ticket> retries;  // They wait for the same outcome.
    // If the round is late, the error describes it as it was at its fullest. So it does not blame
    // a rank that had arrived, and gave up a moment earlier.
    std::size_t most_arrived = 0;
    std::optional<Error> lateness;
  };

  void decide(Attempt& attempt);
  void set_rows(const Attempt& attempt);
  void change_tables(const Attempt& attempt);
  void release_pushes_to_lost_tables(const Commit& commit);
  void set_dense(const Attempt& attempt);
  void join_round(Attempt& attempt);
  void advance_rounds();
  void commit_pushes(std::span<const Attempt> attempts);
  Commit& commit(const Attempt& attempt, Version at_least = 0);

  // These throw the reason to refuse a push.
  std::uint64_t checked_staleness(const Proposal& push) const;
  void check_lr_agrees(const Proposal& push) const;

  Error round_is_late() const;
  double lr_of(const Touch& touch) const;
  std::uint64_t take_step(Catalog::Entry& table);
  Attempt* find_waiting(const ChangeId& id);
  void remove_waiting_if(const auto& predicate);
  void withdraw_if(const auto& reason);
  void announce(const Attempt& attempt, const Outcome& outcome);
  void settle(const Attempt& attempt, const Outcome& outcome);
  Decisions take_decisions();

  TrainingSettings settings_;
  Catalog catalog_;
  RetryRecords records_;
  std::map<std::uint32_t, Attempt> round_;                // The open round, by rank.
  std::map<std::uint32_t, std::deque<Attempt>> waiting_;  // For later rounds. No queue is empty.
  Decisions decisions_;
};

}  // namespace embank
