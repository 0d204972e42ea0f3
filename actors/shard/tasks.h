// The messages between a coordinator and its shards. A shard handles them in the order sent.
#pragma once

#include <variant>

#include "actors/call.h"
#include "actors/shard/loan.h"
#include "actors/shard/snapshot.h"
#include "core/cluster/routing.h"
#include "core/kernels/row_format.h"
#include "storage/rows/row_store.h"

namespace embank {

struct ReadTask {
  CallPtr<Read> call;
  std::size_t part = 0;
  RoutedIds routed;
  Writes writes = Writes::cached;
};

struct ScanTask {
  CallPtr<Scan> call;
  std::uint32_t tag = 0;  // The upper half of a cursor.
};

struct UsageTask {
  CallPtr<Describe> call;
  ShardUsage* usage = nullptr;  // In the call's reply.
};

struct ReadDenseTask {
  CallPtr<ReadDense> call;
};

// A shard's ids of one part of a change, with the matrices that all shards share.
struct Piece {
  RoutedIds routed;
  Array<const float> values;
  std::array<Array<const float>, kMaxSlots> slots;  // Empty if not given.
  std::optional<OnDevice> device;
  Array<const std::uint32_t> counts;
  Array<const std::uint64_t> last_steps;  // As in TablePart.

  bool has_pending_ids() const { return !last_steps.empty() && !counts.empty(); }

  Batch batch() const {
    return {routed.selection(), device, {}, counts.empty() ? nullptr : counts.data()};
  }
};

// Checks a change and reserves room for it, but changes nothing. It is answered with Prepared.
struct PrepareTask {
  Ticket ticket = 0;
  ChangeKind kind = ChangeKind::push;
  std::vector<Piece> pieces;
  bool gradients_checked = false;
  bool is_committed =
      false;  // Set in a replay, where the node's memory limit is no reason to refuse.
};

struct PrepareDenseTask {
  Ticket ticket = 0;
  ChangeKind kind = ChangeKind::push;
  std::vector<DensePart> parts;
  Optimizer optimizer;
};

struct Prepared {
  Ticket ticket = 0;
  std::optional<Error> refusal;
  bool by_log = false;
};

// Applies these prepared changes as one version; the pushes of a round come in rank order. If a
// table has expiry, a shard that a step has no ids for gets this task too, with no tickets.
struct ApplyTask {
  std::vector<Ticket> tickets;
  Step step;
  Version version = 0;
  std::uint64_t clock = 0;  // For a table with retention: its clock after the change.
};

struct DiscardTask {
  Ticket ticket = 0;
};

// Finishes one part of the call, which thereby waits for the tasks before this one.
struct FenceTask {
  std::shared_ptr<CallState> call;
};

// From a shard's own rows, if they work in the background: they have got as far as was asked.
struct FinishedTask {
  std::uint64_t token = 0;
  std::optional<Error> failure;
};

// A step in preparing a rewrite, which the shard runs on its rows once none of them has expired. It
// changes no row, and is answered with Prepared: what `work` throws is the refusal.
struct RewriteTask {
  Ticket ticket = 0;
  std::function<void(const std::shared_ptr<RowStore>&)> work;
};

// Has a draft's shard fill in the loan. It is answered with Prepared.
struct LendTask {
  Ticket ticket = 0;
  std::shared_ptr<Loan> loan;
};

// The shard goes on as that of a table with a new id, so its next increment holds all its rows.
// The changes that are prepared for the old id are dropped.
struct SucceedTask {
  std::shared_ptr<const TableSpec> spec;
  std::function<void(std::shared_ptr<RowStore>&)> rewrite;  // If set, it changes or replaces them.
  Generation generation = 0;  // The latest among the rows that it takes over from a draft.
};

// Every parameter keeps its values and gets fresh slots.
struct SetOptimizerTask {
  Optimizer optimizer;
  Version version = 0;
};

using ShardTask =
    std::variant<ReadTask, ScanTask, UsageTask, PrepareTask, ApplyTask, DiscardTask, FenceTask,
                 FinishedTask, MarkTask, DrainTask, SettleTask, RewriteTask, LendTask, SucceedTask>;
using DenseTask = std::variant<ReadDenseTask, PrepareDenseTask, ApplyTask, DiscardTask, MarkTask,
                               DrainTask, SettleTask, SetOptimizerTask>;

}  // namespace embank
