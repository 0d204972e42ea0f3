#include "client/loading/table_stream.h"

#include "client/routing/by_node.h"
#include "schemas/splitting.h"

namespace embank {

TableStream::TableStream(const CheckpointChain& chain, const StoredTable& table, Wanted wanted,
                         TableRef target)
    : wanted_(wanted),
      target_(std::move(target)),
      clock_shift_(table.steps - std::min(table.steps, table.clock)) {
  const auto remove = [&](const Array<const Id>& ids) { chunks_.push_back({.removed = ids}); };
  const auto store = [&](const std::vector<ChainReader::ShardFile>& files, bool is_oldest) {
    list_chunks(files, is_oldest);
  };
  chain.reader().merge(table, {.newest_first = true, .remove = remove, .store = store});
}

// The files take turns, so that an assign has work for many shards and nodes at once.
void TableStream::list_chunks(const std::vector<ChainReader::ShardFile>& files, bool is_oldest) {
  std::vector<std::pair<std::size_t, Chunk>> by_turn;
  for (const ChainReader::ShardFile& each : files) {
    const auto file = std::make_shared<const RowFile>(each.rows);
    std::size_t turn = 0;
    for (const RowFile::Chunk& rows : file->chunks())
      by_turn.emplace_back(turn++, Chunk{file, &rows, false, is_oldest});
    if (!wanted_.ages) continue;
    for (const RowFile::Chunk& pending : file->pendings())
      by_turn.emplace_back(~std::size_t{0}, Chunk{file, &pending, true, is_oldest});
  }
  std::ranges::stable_sort(by_turn, {}, [](const auto& each) { return each.first; });
  for (auto& each : by_turn) chunks_.push_back(std::move(each.second));
}

std::vector<TablePart> TableStream::next(std::size_t most_bytes) {
  while (next_chunk_ < chunks_.size() && payload_bytes(ahead_, {}) < most_bytes) {
    const Chunk& chunk = chunks_[next_chunk_];
    // Pending ids go apart. Beside rows, a node would reserve the memory of a row for each.
    if (!ahead_.empty() && chunk.is_pending == ahead_.back().counts.empty()) break;
    ++next_chunk_;
    if (chunk.file == nullptr) {
      take_unseen(chunk.removed, true);
    } else if (TablePart part = read_current(chunk); !part.ids.empty()) {
      ahead_.push_back(std::move(part));
    }
  }
  std::vector<MessageParts> assigns = split_parts(ahead_, {}, most_bytes);
  ahead_.clear();
  for (const MessageParts& later : std::span(assigns).subspan(1))
    ahead_.insert(ahead_.end(), later.tables.begin(), later.tables.end());
  return std::move(assigns.front().tables);
}

Array<const std::uint64_t> TableStream::shifted(std::span<const std::uint64_t> steps) const {
  const auto later = Array<std::uint64_t>::uninitialized(steps.size());
  std::ranges::transform(steps, later.begin(), [&](auto step) { return step + clock_shift_; });
  return later;
}

TablePart TableStream::read(const Chunk& chunk) const {
  TablePart part{target_};
  if (chunk.is_pending) {
    const PendingIds pending = chunk.file->pending(*chunk.own);
    part.ids = Array<const Id>::copy_of(pending.ids);
    part.counts = Array<const std::uint32_t>::copy_of(pending.counts);
    part.last_steps = shifted(pending.since);
    return part;
  }
  part.ids = chunk.file->ids(*chunk.own);
  const Rows rows = chunk.file->rows(*chunk.own, wanted_.slots);
  part.values = rows.rows;
  for (const Slot& slot : rows.slots) part.slots.push_back({slot.name, slot.values});
  if (wanted_.ages) part.last_steps = shifted(chunk.file->last_steps(*chunk.own));
  return part;
}

TablePart TableStream::read_current(const Chunk& chunk) {
  TablePart part = read(chunk);
  if (chunk.is_oldest && seen_.size() == 0) return part;
  return part_for(part, take_unseen(part.ids, !chunk.is_oldest));
}

RoutedIds TableStream::take_unseen(std::span<const Id> ids, bool remember) {
  const auto unseen = Array<Id>::uninitialized(ids.size());
  const auto positions = Array<std::uint32_t>::uninitialized(ids.size());
  if (remember) seen_.reserve(seen_.size() + ids.size());
  std::size_t count = 0;
  for (std::uint32_t position = 0; position < ids.size(); ++position) {
    if (seen_.find(ids[position]) != kNoRowIndex) continue;
    if (remember) seen_.insert(ids[position], 0);
    unseen[count] = ids[position];
    positions[count++] = position;
  }
  return {unseen.slice(0, count), positions.slice(0, count)};
}

}  // namespace embank
