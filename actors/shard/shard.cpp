#include "actors/shard/shard.h"

#include "actors/shard/gradients.h"
#include "core/kernels/matrix_kernels.h"
#include "storage/retention/retention.h"

namespace embank {
namespace {

constexpr std::size_t kScanPageBytes = std::size_t{4} << 20;

// Past this, a change is not answered until the rows have caught up. That keeps clients from
// running ahead of a GPU without bound.
constexpr std::size_t kMostBeingApplied = 2;

Columns<const float> matrices_of(const Piece& piece) {
  Columns<const float> columns{piece.values.data()};
  for (std::size_t slot = 0; slot < kMaxSlots; ++slot) {
    columns.slots[slot] = piece.slots[slot].data();
  }
  return columns;
}

}  // namespace

Shard::Shard(TableSpec spec, std::unique_ptr<RowStore> rows, bool has_checkpoints,
             std::shared_ptr<MemoryBudget> budget)
    : spec_(std::move(spec)),
      rows_(std::move(rows)),
      reservations_(std::move(budget)),
      has_checkpoints_(has_checkpoints) {
  if (has_checkpoints) rows_->set_generation(generation_);
  listen_to_rows();
  reservations_.report(*rows_);
}

void Shard::listen_to_rows() {
  if (rows_->retention() == nullptr) return;
  rows_->retention()->set_listener(
      [this](const Array<const Id>& ids, std::span<const Id> outdated) {
        save_before_change({{ids}}, true);
        note_removed(outdated);
        reservations_.note_removed(ids.size());
      });
}

void Shard::note_removed(std::span<const Id> ids) {
  if (has_checkpoints_) removed_.add(ids);
}

std::optional<Prepared> Shard::handle(const ShardTask& task) {
  return loan_ ? dispatch_while_lent(task) : dispatch(task);
}

Shard::Answer Shard::dispatch(const ShardTask& task) {
  return std::visit(
      [this](const auto& each) -> Answer {
        if constexpr (std::is_void_v<decltype(run(each))>) {
          run(each);
          return std::nullopt;
        } else {
          return run(each);
        }
      },
      task);
}

Shard::Answer Shard::run(const FinishedTask& task) {
  return continuations_.extract(task.token).mapped()(task.failure);
}

template <class Then>
void Shard::hold_open(const std::shared_ptr<CallState>& call, RowStore::Until until, Then finally) {
  call->add_parts(1);
  after(until, [call, finally](std::optional<Error> failure) {
    if (!failure) finally();
    call->finish_part(std::move(failure));
    return Answer();
  });
}

void Shard::break_on(const std::optional<Error>& failure) {
  if (failure && !broken_) broken_ = lost_change(concat("table ", quote(spec_.name)), *failure);
}

void Shard::check_intact() const {
  if (broken_) throw Error(*broken_);
}

void Shard::run(const ReadTask& task) {
  const CallPtr<Read>& call = task.call;
  call->do_part([&] {
    check_intact();
    const std::optional<DevicePart>& device = call->request.parts[task.part].device;
    const ReadResult& result = call->reply.parts[task.part];
    Batch batch{task.routed.selection(), {}, {call, &call->lent_memory()}};
    if (device) batch.device = device->arrays;
    if (spec_.ttl_steps) rows_->retention()->drop_expired(batch.ids);
    if (call->request.kind == ReadKind::contains) {
      rows_->contains(batch, result.present.data());
    } else if (device && device->bags) {
      rows_->pool(batch, *device->bags, result.rows.rows.data());
    } else {
      Columns<float> out = columns_of(result.rows);
      out.writes = task.writes;
      rows_->read(batch, out);
    }
    hold_open(call, device ? RowStore::Until::queued : RowStore::Until::finished,
              [kept = task.routed] {});
  });
}

void Shard::run(const ScanTask& task) {
  task.call->do_part([&] {
    check_intact();
    ScanReply& reply = task.call->reply;
    const ScanPage page = allocate_page(task.call->request, reply, spec_, task.tag,
                                        rows_->row_index_end(), kScanPageBytes);
    const auto found = std::make_shared<std::size_t>();
    rows_->scan(page.first, page.count, {}, {page.ids, columns_of(reply.rows), found.get()});
    hold_open(task.call, RowStore::Until::finished,
              [&reply, found] { keep_first(reply.rows, *found); });
  });
}

void Shard::run(const UsageTask& task) {
  task.call->do_part([&] {
    rows_->usage(*task.usage);
    hold_open(task.call);
  });
}

void Shard::run(const FenceTask& task) {
  // The change is committed, so its call succeeds even if the rows have failed.
  after(RowStore::Until::finished, [call = task.call](const std::optional<Error>&) {
    call->finish_part();
    return Answer();
  });
}

Shard::Answer Shard::run(const PrepareTask& task) {
  std::optional<Error> refusal = failure_of([&] { prepare(task); });
  if (refusal && refusal->kind() == ErrorKind::out_of_capacity) {
    refusal = Error(refusal->kind(), concat("table ", quote(spec_.name), ": ", refusal->what()));
  }
  if (refusal || being_applied_ < kMostBeingApplied)
    return Prepared{task.ticket, std::move(refusal)};
  return after(RowStore::Until::finished, [ticket = task.ticket](std::optional<Error> failure) {
    return Answer({ticket, std::move(failure)});
  });
}

void Shard::prepare(const PrepareTask& task) {
  check_intact();
  PreparedChange change{task.kind, task.pieces};
  if (task.kind == ChangeKind::push && !task.gradients_checked) {
    change.pieces = merge_duplicates(std::move(change.pieces), spec_.dim, spec_.admit_after > 1);
    check_gradients(change.pieces);
  }
  for (const Piece& piece : change.pieces) {
    if (task.kind == ChangeKind::assign && !piece.has_pending_ids())
      check_assigned(spec_, piece.routed.selection(), matrices_of(piece));
  }
  reservations_.claim(*rows_, task, change.pieces);
  prepared_.emplace(task.ticket, std::move(change));
}

void Shard::check_gradients(const std::vector<Piece>& pieces) const {
  for (const Piece& piece : pieces) {
    const auto bad = find_overflowing_row(piece.values.data(), piece.routed.selection(), spec_.dim,
                                          overflow_threshold(DType::float32));
    if (bad) throw gradient_not_finite(spec_.name, piece.routed.ids[*bad]);
  }
}

void Shard::run(const ApplyTask& task) {
  std::vector<Piece> pieces;
  // Only duplicates, removals and retention allocate. If that fails, the change is half applied.
  if (!broken_) break_on(failure_of([&] { apply(task, pieces); }));
  for (const Ticket ticket : task.tickets) run(DiscardTask{ticket});
  if (task.tickets.empty()) reservations_.report(*rows_);
  applied_ = task.version;
  ++being_applied_;
  after(RowStore::Until::finished, [this, kept = std::move(pieces)](std::optional<Error> failure) {
    --being_applied_;
    break_on(failure);
    return Answer();
  });
}

void Shard::apply(const ApplyTask& task, std::vector<Piece>& pieces) {
  for (const Ticket ticket : task.tickets) {
    const std::vector<Piece>& more = prepared_.at(ticket).pieces;
    pieces.insert(pieces.end(), more.begin(), more.end());
  }
  const ChangeKind kind =
      task.tickets.empty() ? ChangeKind::assign : prepared_.at(task.tickets.front()).kind;
  if (task.tickets.size() > 1)
    pieces = merge_duplicates(std::move(pieces), spec_.dim, spec_.admit_after > 1);
  const UpdateRule rule =
      kind == ChangeKind::push ? task.step.rule_for(spec_.optimizer) : UpdateRule();
  Retention* const retention = rows_->retention();
  if (retention != nullptr) retention->begin(task.clock);
  for (const Piece& piece : pieces) apply(kind, piece, rule);
  if (retention != nullptr) retention->finish();
}

void Shard::apply(ChangeKind kind, const Piece& piece, const UpdateRule& rule) {
  if (has_checkpoints_) {
    removed_.keep_bounded(*rows_, kind == ChangeKind::remove ? piece.routed.ids.size() : 0);
  }
  if (spec_.ttl_steps) rows_->retention()->drop_expired(piece.routed.ids);
  save_before_change(piece, kind == ChangeKind::push);
  if (kind == ChangeKind::push) {
    rows_->update(piece.batch(), piece.values.data(), rule);
  } else if (!piece.last_steps.empty()) {
    rows_->retention()->assign_aged(piece.batch(), matrices_of(piece), piece.last_steps.data());
  } else if (kind == ChangeKind::assign) {
    rows_->assign(piece.routed.selection(), matrices_of(piece));
  } else {
    note_removed(piece.routed.ids);
    reservations_.note_removed(piece.routed.ids.size());
    rows_->remove(piece.routed.ids);
  }
}

void Shard::run(const DiscardTask& task) {
  prepared_.erase(task.ticket);
  reservations_.release(*rows_, task.ticket);
}

}  // namespace embank
