// A shard's part in a checkpoint.
//
// Each row has the generation in which it last changed, and a checkpoint's marker starts a new one.
// So the rows that are still as they were at the marker are those of older generations, and the
// marker itself touches no row. A row that is about to change before it was sent is sent first.
#include "actors/shard/shard.h"
#include "core/kernels/distinct.h"
#include "storage/checkpoint/row_files.h"

namespace embank {

void Shard::run(const MarkTask& task) {
  removed_.mark();
  const bool has_all_rows = task.snapshot->full || removed_.marked().covers_all;
  const Generations wanted{has_all_rows ? 0 : published_generation_, generation_};
  const std::uint64_t clock = spec_.has_retention() ? rows_->retention()->clock() : 0;
  drain_ = {task.snapshot, task.source, wanted, 0, rows_->row_index_end(), applied_, clock};
  rows_->set_generation(++generation_);
}

void Shard::run(const SettleTask& task) {
  const std::optional<Drain> drain = std::exchange(drain_, {});
  removed_.settle(task.published);
  if (task.published && drain && !drain->is_of_predecessor)
    published_generation_ = drain->wanted.newest;
}

void Shard::abandon_drain() {
  if (!drain_) return;
  drain_->has_lost_rows = true;
  drain_->next = drain_->end;
}

// A failure here ends the checkpoint, and never a change.
template <class Fill>
void Shard::send_rows(SnapshotPiece piece, std::size_t room, Fill fill) {
  piece.snapshot = drain_->snapshot;
  piece.source = drain_->source;
  piece.row_index_end = drain_->end;
  piece.applied = drain_->applied;
  const TableSpec& spec = spec_;
  const auto found = std::make_shared<std::size_t>(0);
  piece.failure = failure_of([&] {
    check_intact();
    if (drain_->has_lost_rows) {
      throw Error(
          ErrorKind::unavailable,
          concat("table ", quote(spec.name), " was rewritten while the checkpoint was written"));
    }
    const auto ids = Array<Id>::uninitialized(room);
    piece.rows = allocate_rows(spec, room, true);
    piece.rows.ids = ids;
    if (spec.has_retention()) piece.ages = std::make_shared<Ages>(Ages{drain_->clock});
    fill(RowStore::Page{ids.data(), columns_of(piece.rows), found.get(), piece.ages.get()});
  });
  after(RowStore::Until::finished,
        [spec, piece, found, room](std::optional<Error> failure) mutable {
          if (!piece.failure) piece.failure = std::move(failure);
          if (!piece.failure) {
            piece.failure = failure_of([&] {
              keep_first(piece.rows, *found);
              if (*found < room - room / 4)
                piece.rows = join_rows(spec, {piece.rows});  // The copy frees the unused room.
            });
          }
          piece.bytes = *found * (sizeof(Id) + reply_bytes_per_id(ReadKind::retrieve, spec)) +
                        (piece.ages ? piece.ages->bytes() : 0);
          if (piece.kind == SnapshotPiece::Kind::saved && piece.bytes == 0 && !piece.failure)
            return Answer();
          const std::shared_ptr<Snapshot> snapshot = piece.snapshot;
          snapshot->send(std::move(piece));
          return Answer();
        });
}

void Shard::run(const DrainTask& task) {
  if (!drain_ || drain_->snapshot != task.snapshot || drain_->finished) return;
  const std::size_t first = drain_->next;
  const std::size_t count = std::min(rows_per_chunk(spec_), drain_->end - first);
  drain_->next += count;
  drain_->finished = drain_->next == drain_->end;
  SnapshotPiece piece;
  piece.kind = drain_->finished ? SnapshotPiece::Kind::last : SnapshotPiece::Kind::drained;
  if (first == 0 && !task.snapshot->full) piece.removed = removed_.marked().chunks;
  send_rows(std::move(piece), count,
            [&](const RowStore::Page& page) { rows_->scan(first, count, drain_->wanted, page); });
}

void Shard::save_before_change(const Piece& piece, bool is_distinct) {
  if (!drain_ || drain_->next == drain_->end) return;
  std::span<const Id> ids = piece.routed.ids;
  Array<const Id> distinct;
  if (!is_distinct) ids = distinct = find_distinct({&ids, 1}).ids;
  const std::size_t most = rows_per_chunk(spec_);
  for (std::size_t first = 0; first < ids.size(); first += most) {
    const Batch batch{{ids.subspan(first, std::min(most, ids.size() - first))}, piece.device};
    send_rows({}, batch.size(), [&](const RowStore::Page& page) {
      rows_->select(batch, drain_->next, drain_->wanted, page);
    });
  }
  after(RowStore::Until::finished,
        [kept = distinct](const std::optional<Error>&) { return Answer(); });
}

}  // namespace embank
