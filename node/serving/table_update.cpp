#include "node/serving/table_update.h"

#include <cstring>

namespace embank {
namespace {

constexpr RowIndex kStays = 0;
constexpr RowIndex kGoes = 1;

// The checkpoints are read newest first, so the first that names an id decides it.
class TableUpdate {
 public:
  TableUpdate(ServedTable& table, UpdateKind kind, Loading& loading)
      : table_(table), kind_(kind), loading_(loading), counts_(table.shards.size()) {}

  void run(const StoredTable& stored) {
    if (kind_ == UpdateKind::fill) reserve_for(stored);
    read(stored);
    finish();
  }

 private:
  using Presence = std::array<std::uint8_t, IdIndex::kMaxBatch>;

  struct Counts {
    std::size_t kept = 0;  // Ids that are served and stay.
    std::size_t added = 0;
    std::size_t removed = 0;
  };

  // Reserving ahead makes a table that is too large fail at once, and builds each index only once.
  void reserve_for(const StoredTable& stored) {
    std::uint64_t least_rows = 0;
    for (const StoredCheckpoint& link : loading_.reader.links()) {
      const StoredTable* const own = link.manifest.find_table(stored.id);
      if (own == nullptr) continue;
      for (const StoredShard& shard : own->shards)
        least_rows -= std::min(least_rows, shard.removed);
      least_rows = std::max(least_rows, own->rows());
    }
    const std::size_t each = least_rows / table_.shards.size();
    std::uint64_t bytes = 0;
    for (const ServedShard& shard : table_.shards) bytes += bytes_to_add(*shard.rows, each);
    loading_.memory.check(bytes);
    for (const ServedShard& shard : table_.shards) shard.rows->reserve(each + each / 50);
  }

  void read(const StoredTable& stored) {
    const auto remove = [&](const Array<const Id>& ids) {
      for_each_shard(ids, kGoes, [&](std::size_t shard, Selection own) {
        if (kind_ == UpdateKind::change) remove_if_stored(shard, own);
      });
      loading_.progress.advance(ids.size_bytes());
    };
    const auto store = [&](const std::vector<ChainReader::ShardFile>& files, bool is_oldest) {
      for (const ChainReader::ShardFile& file : files) read_rows(file.rows, is_oldest);
    };
    loading_.reader.merge(stored, {.newest_first = true, .remove = remove, .store = store});
  }

  void read_rows(const RowFile& file, bool is_oldest) {
    // Nothing is read after the oldest checkpoint, so a new table need not remember its many ids.
    const auto fate = is_oldest && kind_ == UpdateKind::fill ? std::nullopt : std::optional(kStays);
    for (const RowFile::Chunk& chunk : file.chunks()) {
      // The slots are read only so that their checksums are checked.
      const Array<float> rows = file.rows(chunk, true).rows;
      for_each_shard(file.ids(chunk), fate, [&](std::size_t shard, Selection own) {
        kind_ == UpdateKind::fill ? fill(shard, own, rows.data()) : set(shard, own, rows.data());
      });
      loading_.progress.advance(chunk.bytes);
    }
  }

  template <class Take>
  void for_each_shard(const Array<const Id>& ids, std::optional<RowIndex> fate, Take take) {
    const std::vector<RoutedIds> routed = route(ids, static_cast<std::uint32_t>(counts_.size()));
    for (std::size_t shard = 0; shard < routed.size(); ++shard) {
      const Picks own = undecided(routed[shard].selection(), fate);
      if (!own.ids.empty()) take(shard, own.selection());
    }
  }

  Picks undecided(Selection batch, std::optional<RowIndex> fate) {
    if (fate) {
      loading_.memory.check(batch.size() * IdIndex::kMostBytesPerId);
      decided_.reserve(decided_.size() + batch.size());
    }
    Picks picks;
    for_each_slice(batch, IdIndex::kMaxBatch, [&](Selection slice) {
      loading_.progress.advance(0);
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
    if (fate) loading_.memory.take(picks.ids.size() * IdIndex::kMostBytesPerId);
    return picks;
  }

  void fill(std::size_t shard, Selection batch, const float* rows) {
    RowStore& store = *table_.shards[shard].rows;
    loading_.memory.take(bytes_to_add(store, batch.size()));
    store.reserve(batch.size());
    store.assign(batch, {rows});
    finish_work(store);
  }

  // Tells which ids are served, and reads their rows too if there is room for them.
  Presence look_up(std::size_t shard, Selection slice, float* rows = nullptr) {
    loading_.progress.advance(0);
    RowStore& store = *table_.shards[shard].rows;
    Presence present;
    const std::lock_guard lock(loading_.reads);
    store.contains({Selection{slice.ids}}, present.data());
    if (rows != nullptr) store.read({Selection{slice.ids}}, {rows});
    finish_work(store);
    return present;
  }

  void set(std::size_t shard, Selection batch, const float* rows) {
    const std::uint32_t dim = table_.row_spec.dim;
    const std::size_t most = rows_per_slice(dim);
    const bool compares = kind_ == UpdateKind::compare;
    const auto served = Array<float>::uninitialized(compares ? most * dim : 0);
    for_each_slice(batch, most, [&](Selection slice) {
      const Presence present = look_up(shard, slice, served.data());
      Picks changed;
      for (std::size_t i = 0; i < slice.size(); ++i) {
        ++(present[i] != 0 ? counts_[shard].kept : counts_[shard].added);
        const Bytes row = std::as_bytes(std::span(rows + slice.position(i) * dim, dim));
        const bool is_same = compares && present[i] != 0 &&
                             std::memcmp(row.data(), &served[i * dim], row.size()) == 0;
        if (!is_same) changed.add(slice, i);
      }
      if (changed.ids.empty()) return;
      loading_.memory.take(overlay(shard).bytes_to_set(changed.ids.size()));
      overlay(shard).set(changed.selection(), rows);
    });
  }

  void remove_if_stored(std::size_t shard, Selection batch) {
    std::vector<Id> stored;
    for_each_slice(batch, IdIndex::kMaxBatch, [&](Selection slice) {
      const Presence present = look_up(shard, slice);
      for (std::size_t i = 0; i < slice.size(); ++i) {
        if (present[i] != 0) stored.push_back(slice.ids[i]);
      }
    });
    remove_stored(shard, stored);
  }

  void remove_unmentioned(std::size_t shard) {
    const ServedShard& served = table_.shards[shard];
    const Counts& counts = counts_[shard];
    const std::size_t end = served.rows->row_index_end();
    for (std::size_t first = 0; first < end && counts.kept + counts.removed < served.usage.rows;
         first += IdIndex::kMaxBatch) {
      loading_.progress.advance(0);
      std::array<Id, IdIndex::kMaxBatch> ids;
      std::unique_lock lock(loading_.reads);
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

  void remove_stored(std::size_t shard, std::span<const Id> ids) {
    if (ids.empty()) return;
    loading_.memory.take(Overlay::bytes_to_remove(ids.size()));
    overlay(shard).remove(ids);
    counts_[shard].removed += ids.size();
  }

  Overlay& overlay(std::size_t shard) {
    std::shared_ptr<Overlay>& own = table_.shards[shard].overlay;
    if (!own) own = std::make_shared<Overlay>(table_.row_spec);
    return *own;
  }

  void finish() {
    for (std::size_t shard = 0; kind_ == UpdateKind::compare && shard < counts_.size(); ++shard) {
      remove_unmentioned(shard);
    }
    loading_.memory.give_back(decided_.size() * IdIndex::kMostBytesPerId);
    decided_ = IdIndex();
    for (std::size_t i = 0; i < counts_.size(); ++i) {
      ServedShard& shard = table_.shards[i];
      if (kind_ == UpdateKind::fill) {
        shard.rows->usage(shard.usage);
        finish_work(*shard.rows);
        continue;
      }
      const auto [kept, added, removed] = counts_[i];
      shard.usage.rows = shard.usage.rows + added - removed;
      if (added == 0) continue;
      const std::lock_guard lock(loading_.reads);
      loading_.memory.take(bytes_to_add(*shard.rows, added - std::min(added, removed)));
      shard.rows->reserve(added);
    }
  }

  ServedTable& table_;
  UpdateKind kind_;
  Loading& loading_;
  IdIndex decided_;  // Maps each id that has been decided to kStays or kGoes.
  std::vector<Counts> counts_;
};

}  // namespace

void update_table(ServedTable& table, const StoredTable& stored, UpdateKind kind,
                  Loading& loading) {
  TableUpdate(table, kind, loading).run(stored);
}

}  // namespace embank
