#include <algorithm>
#include <vector>

#include "core/kernels/distinct.h"
#include "core/kernels/hash.h"
#include "core/model/errors.h"
#include "storage/rows/block_array.h"
#include "storage/rows/id_index.h"
#include "storage/rows/row_index_pool.h"
#include "storage/rows/row_store.h"

namespace embank {
namespace {

// Ids are looked up a chunk at a time, and then their records are visited. Each of the two loops
// can then prefetch far ahead.
constexpr std::size_t kChunk = IdIndex::kMaxBatch;
using RowIndices = std::array<RowIndex, kChunk>;
using Records = std::array<std::byte*, kChunk>;

class HostRowStore final : public RowStore {
 public:
  explicit HostRowStore(const TableSpec& spec)
      : format_(row_format(spec)), seed_(spec.seed.value()), records_(format_.record_bytes) {}

  bool works_in_background() const override { return false; }

  void when_done(Until, Done done) override { done(std::nullopt); }

  void usage(ShardUsage& out) const override {
    out = {index_.size(), live_.size() * (format_.record_bytes + sizeof(Id)) + index_.bytes()};
  }

  Footprint footprint(Growth more) const override {
    constexpr std::size_t kSmallParts = sizeof(Generation) + IdIndex::kMostBytesPerId;
    const std::size_t rows = index_.size() + more.rows;
    const std::size_t held = std::max(rows, live_.size());
    return {rows * (format_.record_bytes + sizeof(Id) + kSmallParts),
            records_.bytes_for(held) + ids_.bytes_for(held) + held * kSmallParts};
  }

  void reserve(std::size_t more) override {
    const std::size_t total = index_.size() + more;
    if (total > kNoRowIndex) throw shard_is_full();
    records_.reserve(total, live_.size());
    ids_.reserve(total, live_.size());
    pool_.reserve(total);
    if (generation_ != 0) generations_.reserve(total, live_.size());
    if (total > live_.capacity()) live_.reserve(total + total / 2);
    index_.reserve(total);
    reserved_ = std::max(reserved_, total);
  }

  void read(const Batch& batch, Columns<float> out) const override {
    for_each_chunk(batch, [&](Selection chunk, const RowIndices& row_indices) {
      Records records;
      for (std::size_t i = 0; i < chunk.size(); ++i) {
        records[i] = row_indices[i] == kNoRowIndex ? nullptr : records_.at(row_indices[i]);
      }
      read_records(format_, records.data(), chunk, out);
    });
  }

  void pool(const Batch& batch, const BagLayout& bags, float* out) const override {
    const Distinct distinct = find_distinct({&batch.ids, 1});
    const auto rows = Array<float>::uninitialized(distinct.ids.size() * format_.dim);
    read({{distinct.ids}}, {rows.data()});
    pool_rows(rows.data(), distinct.numbers.data(), bags, format_.dim, out);
  }

  void contains(const Batch& batch, std::uint8_t* out) const override {
    for_each_chunk(batch, [&](Selection chunk, const RowIndices& row_indices) {
      for (std::size_t i = 0; i < chunk.size(); ++i) {
        out[chunk.position(i)] = row_indices[i] != kNoRowIndex ? 1 : 0;
      }
    });
  }

  void update(const Batch& batch, const float* grads, const UpdateRule& rule) override {
    UpdateRule seeded = rule;
    seeded.rounding_key = derive_key(seed_, rule.rounding_key);
    RowIndices own;
    for (std::size_t first = 0; first < batch.size(); first += kChunk) {
      const Selection chunk = batch.slice(first, std::min(kChunk, batch.size() - first));
      RowIndex* const row_indices =
          batch.row_indices != nullptr ? batch.row_indices + first : own.data();
      batch.row_indices != nullptr ? find_unknown(chunk.ids, row_indices)
                                   : index_.find(chunk.ids, row_indices);
      add_absent(chunk.ids, row_indices);
      Records records;
      for (std::size_t i = 0; i < chunk.size(); ++i) records[i] = to_change(row_indices[i]);
      update_records(format_, seeded, records.data(), chunk, grads);
    }
  }

  void assign(Selection batch, Columns<const float> in) override {
    for_each_chunk(batch, [&](Selection chunk, const RowIndices& row_indices) {
      Records records;
      for (std::size_t i = 0; i < chunk.size(); ++i) {
        // A duplicate earlier in this chunk may have added the id since it was looked up.
        const RowIndex row_index =
            row_indices[i] != kNoRowIndex ? row_indices[i] : index_.find(chunk.ids[i]);
        records[i] = to_change(row_index != kNoRowIndex ? row_index : add(chunk.ids[i]));
      }
      write_records(format_, records.data(), chunk, in);
    });
  }

  void remove(std::span<const Id> ids) override {
    // The lookup brings the buckets into the cache.
    for_each_chunk({ids}, [&](Selection chunk, const RowIndices&) {
      for (const Id id : chunk.ids) {
        const RowIndex row_index = index_.erase(id);
        if (row_index == kNoRowIndex) continue;
        live_[row_index] = false;
        pool_.give_back(row_index);
      }
    });
  }

  std::size_t row_index_end() const override { return live_.size(); }

  void set_generation(Generation generation) override {
    if (generation == 0) {
      generations_ = BlockArray(sizeof(Generation));
    } else if (generation_ == 0) {
      generations_.reserve(std::max(reserved_, live_.size()), 0);
      for (std::size_t i = 0; i < live_.size(); ++i) generation_at(i) = generation;
    }
    generation_ = generation;
  }

  void scan(std::size_t first, std::size_t count, Generations wanted,
            const Page& out) const override {
    PageFiller filler(*this, out);
    for (std::size_t row_index = first; row_index < first + count; ++row_index) {
      if (live_[row_index] && is_among(row_index, wanted)) filler.add(id_at(row_index), row_index);
    }
    filler.flush();
  }

  void select(const Batch& batch, std::size_t first_row_index, Generations wanted,
              const Page& out) const override {
    PageFiller filler(*this, out);
    for_each_chunk(batch, [&](Selection chunk, const RowIndices& row_indices) {
      for (std::size_t i = 0; i < chunk.size(); ++i) {
        if (row_indices[i] == kNoRowIndex || row_indices[i] < first_row_index) continue;
        if (is_among(row_indices[i], wanted)) filler.add(chunk.ids[i], row_indices[i]);
      }
    });
    filler.flush();
  }

  Reformat prepare_reformat(const TableSpec& spec, std::size_t kept_slots,
                            std::size_t more) override {
    reserve(more);
    // A table that loses its retention needs generations of its own.
    if (generation_ == 0) generations_.reserve(reserved_, 0);
    const RowFormat format = row_format(spec);
    std::shared_ptr<BlockArray> records;
    Rows page;
    if (!keeps_records(format_, format, kept_slots)) {
      records = std::make_shared<BlockArray>(format.record_bytes);
      records->reserve(std::max(index_.size() + more, live_.size()), 0);
      page = allocate_rows(spec, records_at_once(), true);
      page.slots.resize(kept_slots);
    }
    return [this, format, records, page, seed = spec.seed.value()] {
      if (records) rewrite_records(format, std::move(*records), columns_of(page));
      format_ = format;
      seed_ = seed;
    };
  }

  void release_before(std::size_t row_index) override {
    if (index_.size() > 0) index_ = IdIndex();
    records_.release_before(row_index);
    ids_.release_before(row_index);
    if (generation_ != 0) generations_.release_before(row_index);
  }

 private:
  // So many that their rows stay in the cache between being read and being written.
  std::size_t records_at_once() const {
    constexpr std::size_t kNumbers = 16384;
    return std::clamp<std::size_t>(kNumbers / format_.dim, 1, kChunk);
  }

  // Each row keeps its index, and old pages are freed as the new ones fill.
  void rewrite_records(const RowFormat& format, BlockArray records, Columns<float> page) {
    const std::size_t most = records_at_once();
    Records from;
    Records to;
    std::array<Id, kChunk> ids;
    for (std::size_t next = 0; next < live_.size();) {
      std::size_t count = 0;
      for (; next < live_.size() && count < most; ++next) {
        if (!live_[next]) continue;
        from[count] = records_.at(next);
        to[count] = records.at(next);
        ids[count++] = id_at(next);
      }
      read_records(format_, from.data(), {{ids.data(), count}}, page);
      write_records(format, to.data(), {{ids.data(), count}}, as_input(page));
      records_.release_before(next);
    }
    records_ = std::move(records);
  }

  class PageFiller {
   public:
    PageFiller(const HostRowStore& store, const Page& page) : store_(store), page_(page) {
      *page.found = 0;
    }

    void add(Id id, std::size_t row_index) {
      page_.ids[*page_.found + waiting_] = id;
      records_[waiting_++] = store_.records_.at(row_index);
      if (waiting_ == kChunk) flush();
    }

    void flush() {
      const Selection rows{{page_.ids + *page_.found, waiting_}, nullptr, *page_.found};
      read_records(store_.format_, records_.data(), rows, page_.columns);
      *page_.found += std::exchange(waiting_, 0);
    }

   private:
    const HostRowStore& store_;
    const Page& page_;
    Records records_;
    std::size_t waiting_ = 0;
  };

  Generation& generation_at(std::size_t row_index) const {
    return *reinterpret_cast<Generation*>(generations_.at(row_index));
  }

  bool is_among(std::size_t row_index, Generations wanted) const {
    return generation_ == 0 || wanted.include(generation_at(row_index));
  }

  std::byte* to_change(RowIndex row_index) {
    if (generation_ != 0) generation_at(row_index) = generation_;
    return records_.at(row_index);
  }

  template <class Visit>
  void for_each_chunk(Selection batch, Visit visit) const {
    for_each_slice(batch, kChunk, [&](Selection chunk) {
      RowIndices row_indices;
      index_.find(chunk.ids, row_indices.data());
      visit(chunk, row_indices);
    });
  }

  // The ids of a chunk that have no row index. They are picked without a branch, because one that
  // is often guessed wrong keeps the cache misses of the loops over them from overlapping.
  struct Unplaced {
    Unplaced(std::span<const Id> all, const RowIndex* row_indices) {
      for (std::size_t i = 0; i < all.size(); ++i) {
        positions[count] = static_cast<std::uint16_t>(i);
        count += row_indices[i] == kNoRowIndex ? 1 : 0;
      }
      for (std::size_t k = 0; k < count; ++k) ids[k] = all[positions[k]];
    }

    std::size_t count = 0;
    std::array<std::uint16_t, kChunk> positions;
    std::array<Id, kChunk> ids;
  };

  void find_unknown(std::span<const Id> ids, RowIndex* row_indices) const {
    const Unplaced unknown(ids, row_indices);
    if (unknown.count == 0) return;
    RowIndices found;
    index_.find({unknown.ids.data(), unknown.count}, found.data());
    for (std::size_t k = 0; k < unknown.count; ++k) row_indices[unknown.positions[k]] = found[k];
  }

  // Gives initial rows to those of a chunk's distinct ids that have no row index.
  void add_absent(std::span<const Id> ids, RowIndex* row_indices) {
    const Unplaced absent(ids, row_indices);
    if (absent.count == 0) return;
    Records records;
    for (std::size_t k = 0; k < absent.count; ++k) {
      const RowIndex row_index = row_indices[absent.positions[k]] = take_place(absent.ids[k]);
      records[k] = records_.at(row_index);
    }
    for (std::size_t k = 0; k < absent.count; ++k)
      index_.insert(absent.ids[k], row_indices[absent.positions[k]]);
    write_records(format_, records.data(), {{absent.ids.data(), absent.count}}, {});
  }

  Id& id_at(std::size_t row_index) const { return *reinterpret_cast<Id*>(ids_.at(row_index)); }

  RowIndex take_place(Id id) {
    const RowIndex row_index = pool_.take();
    if (row_index == live_.size()) live_.push_back(true);
    live_[row_index] = true;
    id_at(row_index) = id;
    return row_index;
  }

  RowIndex add(Id id) {
    if (const RowIndex soon = pool_.upcoming(); soon != kNoRowIndex)
      __builtin_prefetch(ids_.at(soon));
    const RowIndex row_index = take_place(id);
    index_.insert(id, row_index);
    return row_index;
  }

  RowFormat format_;
  std::uint64_t seed_;
  IdIndex index_;
  BlockArray records_;
  BlockArray ids_{sizeof(Id)};
  std::vector<bool> live_;  // One for each row index that was ever used.
  RowIndexPool pool_;
  std::size_t reserved_ = 0;   // The most rows that room was made for.
  Generation generation_ = 0;  // While it is 0, rows have no generations.
  BlockArray generations_{sizeof(Generation)};
};

}  // namespace

std::unique_ptr<RowStore> make_host_row_store(const TableSpec& spec) {
  return std::make_unique<HostRowStore>(spec);
}

}  // namespace embank
