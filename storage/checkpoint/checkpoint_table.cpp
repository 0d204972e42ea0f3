#include "storage/checkpoint/checkpoint_table.h"

#include <utility>

#include "base/cpu.h"
#include "base/parallel.h"
#include "core/cluster/routing.h"
#include "core/model/errors.h"
#include "storage/rows/row_store.h"

namespace embank {
namespace {

constexpr RowIndex kRemoved = kNoRowIndex - 1;

// Calls visit(i, the row index of ids[i] or kNoRowIndex). Ids are looked up in batches, so that
// their cache misses overlap.
template <class Visit>
void look_up(const IdIndex& index, std::span<const Id> ids, Visit visit) {
  std::array<RowIndex, IdIndex::kMaxBatch> found;
  for (std::size_t first = 0; first < ids.size(); first += found.size()) {
    const std::size_t count = std::min(found.size(), ids.size() - first);
    index.find(ids.subspan(first, count), found.data());
    for (std::size_t i = 0; i < count; ++i) visit(first + i, found[i]);
  }
}

void set_row_indices(IdIndex& index, std::span<const Id> ids, RowIndex first, RowIndex stride) {
  index.reserve(index.size() + ids.size());
  // The lookup only brings the buckets into the cache: an id may come twice.
  look_up(index, ids, [&](std::size_t i, RowIndex) {
    index.erase(ids[i]);
    index.insert(ids[i], std::exchange(first, first + stride));
  });
}

void copy_row(const Rows& from, std::size_t row, const Rows& to, std::size_t position) {
  std::copy_n(from.rows.data() + row * from.dim, from.dim, to.rows.data() + position * from.dim);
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

std::vector<RowIndex> CheckpointTable::find(std::span<const Id> ids) const {
  std::vector<RowIndex> rows(ids.size());
  look_up(*first_link_, ids, [&](std::size_t i, RowIndex row) { rows[i] = row; });
  look_up(*later_, ids, [&](std::size_t i, RowIndex row) {
    if (row != kNoRowIndex) rows[i] = row == kRemoved ? kNoRowIndex : row;
  });
  return rows;
}

template <class Keeps>
Rows CheckpointTable::current_rows(const Chunk& chunk, Parts parts, Keeps keeps) const {
  const Array<const Id> ids = chunk.file->ids(*chunk.own);
  Rows rows =
      parts == Parts::ids ? Rows() : chunk.file->rows(*chunk.own, parts == Parts::rows_and_slots);
  const auto kept = Array<Id>::uninitialized(ids.size());
  std::size_t count = 0;
  look_up(*later_, ids, [&](std::size_t row, RowIndex later) {
    if ((later != kNoRowIndex && later != chunk.first_row + row) || !keeps(ids[row])) return;
    if (count != row) copy_row(rows, row, rows, count);
    kept[count++] = ids[row];
  });
  rows.ids = kept;
  keep_first(rows, count);
  return rows;
}

std::size_t CheckpointTable::chunk_count() {
  open();
  return chunks_.size();
}

Rows CheckpointTable::read_chunk(std::size_t number, Parts parts) {
  open();
  return current_rows(chunks_.at(number), parts, [](Id) { return true; });
}

std::uint64_t CheckpointTable::size() {
  open();
  const std::lock_guard lock(mutex_);
  if (size_) return *size_;
  std::uint64_t count = 0;
  for (const Chunk& chunk : chunks_)
    count += current_rows(chunk, Parts::ids, [](Id) { return true; }).ids.size();
  size_ = count;
  return count;
}

void CheckpointTable::read(std::span<const Id> ids, const Rows& out) {
  index_first_link();
  const std::vector<RowIndex> found = find(ids);
  const RowFormat format = row_format(table_.spec);
  std::map<const Chunk*, std::vector<std::size_t>> positions;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (found[i] != kNoRowIndex) {
      const auto after = std::ranges::upper_bound(chunks_, found[i], {}, &Chunk::first_row);
      positions[&*(after - 1)].push_back(i);
    } else {
      const std::byte* const no_record = nullptr;
      read_records(format, &no_record, Selection{ids}.slice(i, 1), columns_of(out));
    }
  }
  std::vector<const Chunk*> wanted;
  wanted.reserve(positions.size());
  for (const auto& each : positions) wanted.push_back(each.first);
  parallel_for(wanted.size(), wanted.size() * kChunkBytes, [&](std::size_t nth) {
    const StandardFloatMode float_mode;
    const Chunk& chunk = *wanted[nth];
    const Rows rows = chunk.file->rows(*chunk.own, !out.slots.empty());
    for (const std::size_t i : positions.at(&chunk))
      copy_row(rows, found[i] - chunk.first_row, out, i);
  });
}

void CheckpointTable::contains(std::span<const Id> ids, std::uint8_t* out) {
  index_first_link();
  for (const RowIndex row : find(ids)) *out++ = row != kNoRowIndex ? 1 : 0;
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
  return current_rows(chunks_[cursor++], Parts::rows_and_slots,
                      [&](Id id) { return shard_of(id, shards, bits) == shard; });
}

}  // namespace embank
