#include "node/serving/table_update.h"

#include <cstring>

namespace embank {
namespace {

constexpr RowIndex kStays = 0;
constexpr RowIndex kGoes = 1;

}  // namespace

TableUpdate::TableUpdate(ServedTable& table, Kind kind, FairMutex& reads, MemoryTally& memory,
                         Progress& progress)
    : table_(table),
      kind_(kind),
      reads_(reads),
      memory_(memory),
      progress_(progress),
      counts_(table.shards.size()) {}

// Reserving ahead makes a table that is too large fail at once, and builds each index only once.
void TableUpdate::expect(std::uint64_t rows) {
  const std::size_t each = rows / table_.shards.size();
  std::uint64_t bytes = 0;
  for (const ServedShard& shard : table_.shards) bytes += bytes_to_add(*shard.rows, each);
  memory_.check(bytes);
  for (const ServedShard& shard : table_.shards) shard.rows->reserve(each + each / 50);
}

void TableUpdate::read(ChainReader& reader, const StoredTable& stored) {
  const auto remove = [&](const Array<const Id>& ids) {
    for_each_shard(ids, kGoes, [&](std::size_t shard, Selection own) {
      if (kind_ == Kind::change) remove_if_stored(shard, own);
    });
    progress_.advance(ids.size_bytes());
  };
  const auto store = [&](const std::vector<ChainReader::ShardFile>& files, bool is_oldest) {
    for (const ChainReader::ShardFile& file : files) read_rows(file.rows, is_oldest);
  };
  reader.merge(stored, {.newest_first = true, .remove = remove, .store = store});
}

void TableUpdate::read_rows(const RowFile& file, bool is_oldest) {
  // Nothing is read after the oldest checkpoint, so a new table need not remember its many ids.
  const auto fate = is_oldest && kind_ == Kind::fill ? std::nullopt : std::optional(kStays);
  for (const RowFile::Chunk& chunk : file.chunks()) {
    // The slots are read only so that their checksums are checked.
    const Array<float> rows = file.rows(chunk, true).rows;
    for_each_shard(file.ids(chunk), fate, [&](std::size_t shard, Selection own) {
      kind_ == Kind::fill ? fill(shard, own, rows.data()) : set(shard, own, rows.data());
    });
    progress_.advance(chunk.bytes);
  }
}

template <class Take>
void TableUpdate::for_each_shard(const Array<const Id>& ids, std::optional<RowIndex> fate,
                                 Take take) {
  const std::vector<RoutedIds> routed = route(ids, static_cast<std::uint32_t>(counts_.size()));
  for (std::size_t shard = 0; shard < routed.size(); ++shard) {
    const Picks own = undecided(routed[shard].selection(), fate);
    if (!own.ids.empty()) take(shard, own.selection());
  }
}

Picks TableUpdate::undecided(Selection batch, std::optional<RowIndex> fate) {
  if (fate) {
    memory_.check(batch.size() * IdIndex::kMostBytesPerId);
    decided_.reserve(decided_.size() + batch.size());
  }
  Picks picks;
  for_each_slice(batch, IdIndex::kMaxBatch, [&](Selection slice) {
    progress_.advance(0);
    std::array<RowIndex, IdIndex::kMaxBatch> earlier;
    decided_.find(slice.ids, earlier.data());
    for (std::size_t i = 0; i < slice.size(); ++i) {
      // A list of removals may repeat an id.
      if (earlier[i] != kNoRowIndex || (fate && decided_.find(slice.ids[i]) != kNoRowIndex))
        continue;
      if (fate) decided_.insert(slice.ids[i], *fate);
      picks.add(slice, i);
    }
  });
  if (fate) memory_.take(picks.ids.size() * IdIndex::kMostBytesPerId);
  return picks;
}

void TableUpdate::fill(std::size_t shard, Selection batch, const float* rows) {
  RowStore& store = *table_.shards[shard].rows;
  memory_.take(bytes_to_add(store, batch.size()));
  store.reserve(batch.size());
  store.assign(batch, {rows});
  finish_work(store);
}

// Tells which ids are served, and reads their rows too if there is room for them.
TableUpdate::Presence TableUpdate::look_up(std::size_t shard, Selection slice, float* rows) {
  progress_.advance(0);
  RowStore& store = *table_.shards[shard].rows;
  Presence present;
  const std::lock_guard lock(reads_);
  store.contains({Selection{slice.ids}}, present.data());
  if (rows != nullptr) store.read({Selection{slice.ids}}, {rows});
  finish_work(store);
  return present;
}

void TableUpdate::set(std::size_t shard, Selection batch, const float* rows) {
  const std::uint32_t dim = table_.row_spec.dim;
  const std::size_t most = rows_per_slice(dim);
  const bool compares = kind_ == Kind::compare;
  const auto served = Array<float>::uninitialized(compares ? most * dim : 0);
  for_each_slice(batch, most, [&](Selection slice) {
    const Presence present = look_up(shard, slice, served.data());
    Picks changed;
    for (std::size_t i = 0; i < slice.size(); ++i) {
      ++(present[i] != 0 ? counts_[shard].kept : counts_[shard].added);
      const Bytes row = std::as_bytes(std::span(rows + slice.position(i) * dim, dim));
      const bool is_same =
          compares && present[i] != 0 && std::memcmp(row.data(), &served[i * dim], row.size()) == 0;
      if (!is_same) changed.add(slice, i);
    }
    if (changed.ids.empty()) return;
    memory_.take(overlay(shard).bytes_to_set(changed.ids.size()));
    overlay(shard).set(changed.selection(), rows);
  });
}

void TableUpdate::remove_if_stored(std::size_t shard, Selection batch) {
  std::vector<Id> stored;
  for_each_slice(batch, IdIndex::kMaxBatch, [&](Selection slice) {
    const Presence present = look_up(shard, slice);
    for (std::size_t i = 0; i < slice.size(); ++i) {
      if (present[i] != 0) stored.push_back(slice.ids[i]);
    }
  });
  remove_stored(shard, stored);
}

void TableUpdate::remove_unmentioned(std::size_t shard) {
  const ServedShard& served = table_.shards[shard];
  const Counts& counts = counts_[shard];
  const std::size_t end = served.rows->row_index_end();
  for (std::size_t first = 0; first < end && counts.kept + counts.removed < served.usage.rows;
       first += IdIndex::kMaxBatch) {
    progress_.advance(0);
    std::array<Id, IdIndex::kMaxBatch> ids;
    std::unique_lock lock(reads_);
    const std::size_t found = scan_now(*served.rows, first, ids.size(), {ids.data()}).size();
    lock.unlock();
    std::array<RowIndex, IdIndex::kMaxBatch> fates;
    decided_.find({ids.data(), found}, fates.data());
    std::size_t gone = 0;
    for (std::size_t i = 0; i < found; ++i) {
      if (fates[i] != kStays) ids[gone++] = ids[i];
    }
    remove_stored(shard, {ids.data(), gone});
  }
}

void TableUpdate::remove_stored(std::size_t shard, std::span<const Id> ids) {
  if (ids.empty()) return;
  memory_.take(Overlay::bytes_to_remove(ids.size()));
  overlay(shard).remove(ids);
  counts_[shard].removed += ids.size();
}

Overlay& TableUpdate::overlay(std::size_t shard) {
  std::shared_ptr<Overlay>& own = table_.shards[shard].overlay;
  if (!own) own = std::make_shared<Overlay>(table_.row_spec);
  return *own;
}

void TableUpdate::finish() {
  for (std::size_t shard = 0; kind_ == Kind::compare && shard < counts_.size(); ++shard) {
    remove_unmentioned(shard);
  }
  memory_.give_back(decided_.size() * IdIndex::kMostBytesPerId);
  decided_ = IdIndex();
  for (std::size_t i = 0; i < counts_.size(); ++i) {
    ServedShard& shard = table_.shards[i];
    if (kind_ == Kind::fill) {
      shard.rows->usage(shard.usage);
      finish_work(*shard.rows);
      continue;
    }
    const auto [kept, added, removed] = counts_[i];
    shard.usage.rows = shard.usage.rows + added - removed;
    if (added == 0) continue;
    const std::lock_guard lock(reads_);
    memory_.take(bytes_to_add(*shard.rows, added - std::min(added, removed)));
    shard.rows->reserve(added);
  }
}

}  // namespace embank
