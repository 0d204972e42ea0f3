#include "storage/checkpoint_table.h"

#include "core/errors.h"
#include "core/hash.h"
#include "storage/row_store.h"

namespace embank {
namespace {

void copy_row(const Rows& from, std::size_t row, const Rows& to, std::size_t position) {
  std::copy_n(&from.rows[row * from.dim], from.dim, &to.rows[position * from.dim]);
  for (std::size_t s = 0; s < to.slots.size(); ++s) {
    const std::size_t width = to.slots[s].width;
    std::copy_n(&from.slots[s].values[row * width], width, &to.slots[s].values[position * width]);
  }
}

}  // namespace

void CheckpointTable::build_index() {
  const std::lock_guard lock(mutex_);
  if (index_) return;
  IdIndex index;
  std::vector<Chunk> chunks;
  std::uint64_t rows = 0;
  for (const StoredCheckpoint& link : chain_.links()) {
    const std::size_t first_of_link = chunks.size();
    for (const CheckpointChain::Part& part : chain_.parts(link, table_)) {
      const auto file = std::make_shared<const RowFile>(chain_.open(link, table_, part));
      for (const RowFile::Chunk& removal : file->removals()) {
        for (const Id id : file->removed(removal)) index.erase(id);
      }
      for (const RowFile::Chunk& chunk : file->chunks()) {
        chunks.push_back({file, &chunk, part.shard, static_cast<Place>(rows)});
        rows += chunk.rows;
      }
    }
    if (rows > kNoPlace) {
      throw Error(ErrorKind::out_of_capacity,
                  concat("table ", quote(table_.spec.name), " has more than ", kNoPlace,
                         " rows, which is too many to read in place: restore it"));
    }
    if (first_of_link == 0) index.reserve(rows);
    for (const Chunk& chunk : std::span(chunks).subspan(first_of_link)) {
      index.reserve(index.size() + chunk.own->rows);
      Place row = chunk.first_row;
      for (const Id id : chunk.file->ids(*chunk.own)) {
        index.erase(id);
        index.insert(id, row++);
      }
    }
  }
  chunks_ = std::move(chunks);
  index_ = std::move(index);
}

std::uint64_t CheckpointTable::size() {
  build_index();
  return index_->size();
}

void CheckpointTable::read(std::span<const Id> ids, const Rows& out) {
  build_index();
  std::vector<std::pair<Place, std::size_t>> wanted;
  const RowFormat format = row_format(table_.spec);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (const Place row = index_->find(ids[i]); row != kNoPlace) {
      wanted.emplace_back(row, i);
    } else {
      const std::byte* const no_record = nullptr;
      read_records(format, &no_record, Selection{ids}.slice(i, 1), columns_of(out));
    }
  }
  std::sort(wanted.begin(), wanted.end());
  for (auto next = wanted.begin(); next != wanted.end();) {
    const Chunk& chunk =
        *(std::ranges::upper_bound(chunks_, next->first, {}, &Chunk::first_row) - 1);
    const Rows rows = chunk.file->rows(*chunk.own, !out.slots.empty());
    for (; next != wanted.end() && next->first - chunk.first_row < chunk.own->rows; ++next) {
      copy_row(rows, next->first - chunk.first_row, out, next->second);
    }
  }
}

void CheckpointTable::contains(std::span<const Id> ids, std::uint8_t* out) {
  build_index();
  for (const Id id : ids) *out++ = index_->find(id) != kNoPlace ? 1 : 0;
}

Rows CheckpointTable::scan(std::uint32_t shard, std::uint64_t& cursor) {
  build_index();
  const std::uint32_t shards = table_.spec.shards.value();
  const auto overlaps = [&](const Chunk& chunk) {
    return chunk.shard->first_partition < first_partition(shard + 1, shards) &&
           first_partition(shard, shards) < chunk.shard->end_partition;
  };
  while (cursor < chunks_.size() && !overlaps(chunks_[cursor])) ++cursor;
  if (cursor >= chunks_.size()) {
    cursor = 0;
    return allocate_rows(table_.spec, 0, true);
  }
  const Chunk& chunk = chunks_[cursor++];
  const Array<const Id> ids = chunk.file->ids(*chunk.own);
  Rows rows = chunk.file->rows(*chunk.own, true);
  const auto kept = Array<Id>::uninitialized(ids.size());
  std::size_t count = 0;
  for (std::size_t row = 0; row < ids.size(); ++row) {
    // A later checkpoint may have changed or removed it.
    if (index_->find(ids[row]) != chunk.first_row + row || shard_of(ids[row], shards) != shard)
      continue;
    if (count != row) copy_row(rows, row, rows, count);
    kept[count++] = ids[row];
  }
  rows.ids = kept;
  keep_first(rows, count);
  return rows;
}

}  // namespace embank
