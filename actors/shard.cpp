#include "actors/shard.h"

#include "actors/gradients.h"
#include "core/matrix_kernels.h"
#include "core/spec_rules.h"

namespace embank {
namespace {

constexpr std::size_t kScanPageBytes = std::size_t{4} << 20;

Columns<const float> matrices_of(const Piece& piece) {
  Columns<const float> columns{piece.values.data()};
  for (std::size_t slot = 0; slot < kMaxSlots; ++slot) {
    columns.slots[slot] = piece.slots[slot].data();
  }
  return columns;
}

}  // namespace

Shard::Shard(TableSpec spec, std::unique_ptr<RowStore> rows)
    : spec_(std::move(spec)), rows_(std::move(rows)) {}

std::optional<Staged> Shard::handle(const ShardTask& task) {
  if (const auto* stage = std::get_if<StageTask>(&task)) return run(*stage);
  std::visit([&](const auto& other) { run(other); }, task);
  return std::nullopt;
}

void Shard::check_intact() const {
  if (broken_) throw Error(*broken_);
}

void Shard::run(const ReadTask& task) {
  task.call->do_part([&] {
    check_intact();
    const ReadResult& result = task.call->reply.parts[task.part];
    if (task.call->request.kind == ReadKind::contains) {
      rows_->contains(task.share.selection(), result.present.data());
    } else {
      Columns<float> out = columns_of(result.rows);
      out.writes = task.writes;
      rows_->read(task.share.selection(), out);
    }
  });
}

void Shard::run(const ScanTask& task) {
  task.call->do_part([&] {
    check_intact();
    const std::size_t row_bytes = sizeof(Id) + reply_bytes_per_id(ReadKind::retrieve, spec_);
    const RowStore::Page page = rows_->scan(task.call->request.cursor, kScanPageBytes / row_bytes);
    ScanReply& reply = task.call->reply;
    reply.rows = allocate_rows(spec_, page.ids.size(), true);
    reply.rows.ids = page.ids;
    reply.cursor = page.cursor;
    rows_->read({reply.rows.ids}, columns_of(reply.rows));
  });
}

void Shard::run(const UsageTask& task) {
  task.call->do_part([&] { *task.usage = rows_->usage(); });
}

Staged Shard::run(const StageTask& task) {
  std::optional<Error> refusal = failure_of([&] { stage(task); });
  if (refusal && refusal->kind() == ErrorKind::out_of_capacity) {
    refusal = Error(refusal->kind(), concat("table ", quote(spec_.name), ": ", refusal->what()));
  }
  return {task.ticket, std::move(refusal)};
}

void Shard::stage(const StageTask& task) {
  check_intact();
  StagedChange change{task.kind, task.pieces};
  if (task.kind == ChangeKind::push && !task.gradients_checked) {
    change.pieces = merge_duplicates(std::move(change.pieces), spec_.dim);
    check_gradients(change.pieces);
  }
  for (const Piece& piece : change.pieces) {
    if (task.kind == ChangeKind::assign) check_assigned(piece);
    // Any id may be new by the time this is applied. Room that is not used costs no memory.
    if (task.kind != ChangeKind::remove) change.reserved += piece.share.ids.size();
  }
  rows_->reserve(reserved_ + change.reserved);
  reserved_ += staged_.emplace(task.ticket, std::move(change)).first->second.reserved;
}

void Shard::check_gradients(const std::vector<Piece>& pieces) const {
  for (const Piece& piece : pieces) {
    const auto bad = find_overflowing_row(piece.values.data(), piece.share.selection(), spec_.dim,
                                          overflow_threshold(DType::float32));
    if (bad) throw gradient_not_finite(spec_.name, piece.share.ids[*bad]);
  }
}

void Shard::check_assigned(const Piece& piece) const {
  const Selection batch = piece.share.selection();
  if (const auto bad = find_overflowing_row(piece.values.data(), batch, spec_.dim,
                                            overflow_threshold(spec_.dtype))) {
    throw table_error(spec_.name, "the row for id ", batch.ids[*bad],
                      " has a NaN, an infinity or a value too large for the table's dtype");
  }
  const std::vector<std::string> names = slot_names(spec_.optimizer);
  const std::size_t width = slot_width(spec_.optimizer, spec_.dim);
  for (std::size_t slot = 0; slot < names.size(); ++slot) {
    const float* const values = piece.slots.at(slot).data();
    if (values == nullptr) continue;
    const auto refuse = [&](std::size_t i, const char* what) {
      return table_error(spec_.name, "slot ", quote(names[slot]), " of id ", batch.ids[i], what);
    };
    if (const auto bad =
            find_overflowing_row(values, batch, width, overflow_threshold(DType::float32))) {
      throw refuse(*bad, " has a NaN or an infinity");
    }
    if (!is_second_moment(names[slot])) continue;
    for (std::size_t i = 0; i < batch.size(); ++i) {
      const float* const row = values + batch.position(i) * width;
      if (std::any_of(row, row + width, [](float value) { return value < 0; })) {
        throw refuse(i, " is negative, but it holds squares");
      }
    }
  }
}

void Shard::run(const ApplyTask& task) {
  if (!broken_) {
    // Only merging a round's gradients allocates. If that fails, the change is half applied.
    if (const auto failure = failure_of([&] { apply(task); })) {
      broken_ = lost_change(concat("table ", quote(spec_.name)), *failure);
    }
  }
  for (const Ticket ticket : task.tickets) run(DiscardTask{ticket});
}

void Shard::apply(const ApplyTask& task) {
  const StagedChange& first = staged_.at(task.tickets.front());
  if (first.kind == ChangeKind::assign) {
    for (const Piece& piece : first.pieces)
      rows_->assign(piece.share.selection(), matrices_of(piece));
    return;
  }
  if (first.kind == ChangeKind::remove) {
    for (const Piece& piece : first.pieces) rows_->remove(piece.share.ids);
    return;
  }
  std::vector<Piece> pieces;
  for (const Ticket ticket : task.tickets) {
    const std::vector<Piece>& more = staged_.at(ticket).pieces;
    pieces.insert(pieces.end(), more.begin(), more.end());
  }
  if (task.tickets.size() > 1) pieces = merge_duplicates(std::move(pieces), spec_.dim);
  const UpdateRule rule = update_rule(spec_.optimizer, task.step.lr, task.step.number);
  for (const Piece& piece : pieces) {
    rows_->update(piece.share.selection(), piece.values.data(), rule);
  }
}

void Shard::run(const DiscardTask& task) {
  if (const auto change = staged_.extract(task.ticket)) reserved_ -= change.mapped().reserved;
}

}  // namespace embank
