#include "storage/checkpoint/checkpoint_table.h"

#include <utility>

#include "core/cluster/routing.h"
#include "core/model/errors.h"
#include "storage/rows/row_store.h"

namespace embank {
namespace {

constexpr RowIndex kRemoved = kNoRowIndex - 1;

void set_row_indices(IdIndex& index, std::span<const Id> ids, RowIndex first, RowIndex stride) {
  index.reserve(index.size() + ids.size());
  for (const Id id : ids) {
    index.erase(id);
    index.insert(id, std::exchange(first, first + stride));
  }
}

void copy_row(const Rows& from, std::size_t row, const Rows& to, std::size_t position) {
  std::copy_n(&from.rows[row * from.dim], from.dim, &to.rows[position * from.dim]);
  for (std::size_t s = 0; s < to.slots.size(); ++s) {
    const std::size_t width = to.slots[s].width;
    std::copy_n(&from.slots[s].values[row * width], width, &to.slots[s].values[position * width]);
  }
}

}  // namespace

void CheckpointTable::open() {
  const std::lock_guard lock(mutex_);
  if (later_) return;
  IdIndex later;
  std::vector<Chunk> chunks;
  std::uint64_t rows = 0;
  const auto remove = [&](const Array<const Id>& ids) {
    if (!chunks.empty()) set_row_indices(later, ids, kRemoved, 0);
  };
  const auto store = [&](const std::vector<ChainReader::ShardFile>& files, bool) {
    const std::size_t earlier = chunks.size();
    for (const ChainReader::ShardFile& each : files) {
      const auto file = std::make_shared<const RowFile>(each.rows);
      for (const RowFile::Chunk& chunk : file->chunks()) {
        chunks.push_back({file, &chunk, each.shard, static_cast<RowIndex>(rows)});
        rows += chunk.rows;
      }
    }
    if (rows > kRemoved) {
      throw Error(ErrorKind::out_of_capacity,
                  concat("table ", quote(table_.spec.name), " has more than ", kRemoved,
                         " rows, which is too many to read in place: restore it"));
    }
    if (earlier == 0) {
      first_link_chunks_ = chunks.size();
      return;
    }
    for (const Chunk& chunk : std::span(chunks).subspan(earlier)) {
      set_row_indices(later, chunk.file->ids(*chunk.own), chunk.first_row, 1);
    }
  };
  chain_.reader().merge(table_, {.remove = remove, .store = store});
  chunks_ = std::move(chunks);
  later_ = std::move(later);
}

void CheckpointTable::index_first_link() {
  open();
  const std::lock_guard lock(mutex_);
  if (first_link_) return;
  const auto chunks = std::span(chunks_).first(first_link_chunks_);
  IdIndex index;
  if (!chunks.empty()) index.reserve(chunks.back().first_row + chunks.back().own->rows);
  for (const Chunk& chunk : chunks) {
    set_row_indices(index, chunk.file->ids(*chunk.own), chunk.first_row, 1);
  }
  first_link_ = std::move(index);
}

RowIndex CheckpointTable::find(Id id) const {
  const RowIndex later = later_->find(id);
  return later == kNoRowIndex ? first_link_->find(id) : later == kRemoved ? kNoRowIndex : later;
}

bool CheckpointTable::is_current(const Chunk& chunk, std::size_t row, Id id) const {
  const RowIndex later = later_->find(id);
  return later == kNoRowIndex || later == chunk.first_row + row;
}

std::uint64_t CheckpointTable::size() {
  open();
  const std::lock_guard lock(mutex_);
  if (size_) return *size_;
  std::uint64_t count = 0;
  for (const Chunk& chunk : chunks_) {
    const Array<const Id> ids = chunk.file->ids(*chunk.own);
    for (std::size_t row = 0; row < ids.size(); ++row) {
      if (is_current(chunk, row, ids[row])) ++count;
    }
  }
  size_ = count;
  return count;
}

void CheckpointTable::read(std::span<const Id> ids, const Rows& out) {
  index_first_link();
  std::vector<std::pair<RowIndex, std::size_t>> wanted;
  const RowFormat format = row_format(table_.spec);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (const RowIndex row = find(ids[i]); row != kNoRowIndex) {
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
  index_first_link();
  for (const Id id : ids) *out++ = find(id) != kNoRowIndex ? 1 : 0;
}

Rows CheckpointTable::scan(std::uint32_t shard, std::uint64_t& cursor) {
  open();
  const std::uint32_t shards = table_.spec.shards.value();
  const std::uint32_t bits = partition_bits(table_.spec);
  const PartitionRange own = ClusterMap().partitions_of(0, table_.spec, shard);
  while (cursor < chunks_.size() && !own.overlaps(chunks_[cursor].shard->partitions())) ++cursor;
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
    if (!is_current(chunk, row, ids[row]) || shard_of(ids[row], shards, bits) != shard) continue;
    if (count != row) copy_row(rows, row, rows, count);
    kept[count++] = ids[row];
  }
  rows.ids = kept;
  keep_first(rows, count);
  return rows;
}

}  // namespace embank
