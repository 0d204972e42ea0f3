#include <algorithm>
#include <vector>

#include "core/kernels/distinct.h"
#include "core/kernels/hash.h"
#include "core/model/errors.h"
#include "storage/rows/block_array.h"
#include "storage/rows/id_index.h"
#include "storage/rows/place_pool.h"
#include "storage/rows/row_store.h"

namespace embank {
namespace {

// Ids are looked up a chunk at a time, and then their records are visited. Each of the two loops
// can then prefetch far ahead.
constexpr std::size_t kChunk = IdIndex::kMaxBatch;
using Places = std::array<Place, kChunk>;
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
    const std::size_t places = std::max(rows, live_.size());
    return {rows * (format_.record_bytes + sizeof(Id) + kSmallParts),
            records_.bytes_for(places) + ids_.bytes_for(places) + places * kSmallParts};
  }

  void reserve(std::size_t more) override {
    const std::size_t total = index_.size() + more;
    if (total > kNoPlace) throw shard_is_full();
    records_.reserve(total, live_.size());
    ids_.reserve(total, live_.size());
    pool_.reserve(total);
    if (generation_ != 0) generations_.reserve(total, live_.size());
    if (total > live_.capacity()) live_.reserve(total + total / 2);
    index_.reserve(total);
  }

  void read(const Batch& batch, Columns<float> out) const override {
    for_each_chunk(batch, [&](Selection chunk, const Places& places) {
      Records records;
      for (std::size_t i = 0; i < chunk.size(); ++i) {
        records[i] = places[i] == kNoPlace ? nullptr : records_.at(places[i]);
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
    for_each_chunk(batch, [&](Selection chunk, const Places& places) {
      for (std::size_t i = 0; i < chunk.size(); ++i) {
        out[chunk.position(i)] = places[i] != kNoPlace ? 1 : 0;
      }
    });
  }

  void update(const Batch& batch, const float* grads, const UpdateRule& rule) override {
    UpdateRule seeded = rule;
    seeded.rounding_key = derive_key(seed_, rule.rounding_key);
    Places own;
    for (std::size_t first = 0; first < batch.size(); first += kChunk) {
      const Selection chunk = batch.slice(first, std::min(kChunk, batch.size() - first));
      Place* const places = batch.places != nullptr ? batch.places + first : own.data();
      batch.places != nullptr ? find_unknown(chunk.ids, places) : index_.find(chunk.ids, places);
      Records records;
      Records new_records;
      std::array<Id, kChunk> new_ids;
      std::size_t added = 0;
      for (std::size_t i = 0; i < chunk.size(); ++i) {
        if (places[i] != kNoPlace) {
          records[i] = to_change(places[i]);
        } else {
          new_ids[added] = chunk.ids[i];
          places[i] = add(chunk.ids[i]);
          new_records[added++] = records[i] = to_change(places[i]);
        }
      }
      if (added > 0) write_records(format_, new_records.data(), {{new_ids.data(), added}}, {});
      update_records(format_, seeded, records.data(), chunk, grads);
    }
  }

  void assign(Selection batch, Columns<const float> in) override {
    for_each_chunk(batch, [&](Selection chunk, const Places& places) {
      Records records;
      for (std::size_t i = 0; i < chunk.size(); ++i) {
        // A duplicate earlier in this chunk may have added the id since it was looked up.
        const Place place = places[i] != kNoPlace ? places[i] : index_.find(chunk.ids[i]);
        records[i] = to_change(place != kNoPlace ? place : add(chunk.ids[i]));
      }
      write_records(format_, records.data(), chunk, in);
    });
  }

  void remove(std::span<const Id> ids) override {
    // The lookup brings the buckets into the cache.
    for_each_chunk({ids}, [&](Selection chunk, const Places&) {
      for (const Id id : chunk.ids) {
        const Place place = index_.erase(id);
        if (place == kNoPlace) continue;
        live_[place] = false;
        pool_.give_back(place);
      }
    });
  }

  std::size_t places() const override { return live_.size(); }

  void set_generation(Generation generation) override { generation_ = generation; }

  void scan(std::size_t first, std::size_t count, Generations wanted,
            const Page& out) const override {
    Finds finds(*this, out);
    for (std::size_t place = first; place < first + count; ++place) {
      if (live_[place] && is_among(place, wanted)) finds.add(id_at(place), place);
    }
    finds.flush();
  }

  void select(const Batch& batch, std::size_t first_place, Generations wanted,
              const Page& out) const override {
    Finds finds(*this, out);
    for_each_chunk(batch, [&](Selection chunk, const Places& places) {
      for (std::size_t i = 0; i < chunk.size(); ++i) {
        if (places[i] == kNoPlace || places[i] < first_place) continue;
        if (is_among(places[i], wanted)) finds.add(chunk.ids[i], places[i]);
      }
    });
    finds.flush();
  }

 private:
  // Fills a page, a chunk of records at a time.
  class Finds {
   public:
    Finds(const HostRowStore& store, const Page& page) : store_(store), page_(page) {
      *page.found = 0;
    }

    void add(Id id, std::size_t place) {
      page_.ids[*page_.found + waiting_] = id;
      records_[waiting_++] = store_.records_.at(place);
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

  Generation& generation_at(std::size_t place) const {
    return *reinterpret_cast<Generation*>(generations_.at(place));
  }

  bool is_among(std::size_t place, Generations wanted) const {
    return generation_ == 0 || wanted.include(generation_at(place));
  }

  std::byte* to_change(Place place) {
    if (generation_ != 0) generation_at(place) = generation_;
    return records_.at(place);
  }

  template <class Visit>
  void for_each_chunk(Selection batch, Visit visit) const {
    Places places;
    for (std::size_t first = 0; first < batch.size(); first += kChunk) {
      const Selection chunk = batch.slice(first, std::min(kChunk, batch.size() - first));
      index_.find(chunk.ids, places.data());
      visit(chunk, places);
    }
  }

  void find_unknown(std::span<const Id> ids, Place* places) const {
    std::array<Id, kChunk> unknown;
    std::size_t count = 0;
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (places[i] == kNoPlace) unknown[count++] = ids[i];
    }
    if (count == 0) return;
    Places found;
    index_.find({unknown.data(), count}, found.data());
    for (std::size_t i = 0, next = 0; next < count; ++i) {
      if (places[i] == kNoPlace) places[i] = found[next++];
    }
  }

  Id& id_at(std::size_t place) const { return *reinterpret_cast<Id*>(ids_.at(place)); }

  Place add(Id id) {
    const Place place = pool_.take();
    if (const Place soon = pool_.upcoming(); soon != kNoPlace) __builtin_prefetch(ids_.at(soon));
    if (place == live_.size()) live_.push_back(true);
    live_[place] = true;
    id_at(place) = id;
    index_.insert(id, place);
    return place;
  }

  RowFormat format_;
  std::uint64_t seed_;
  IdIndex index_;
  BlockArray records_;
  BlockArray ids_{sizeof(Id)};
  std::vector<bool> live_;  // One for each place that was ever used.
  PlacePool pool_;
  Generation generation_ = 0;  // While it is 0, none is kept.
  BlockArray generations_{sizeof(Generation)};
};

}  // namespace

std::unique_ptr<RowStore> make_host_row_store(const TableSpec& spec) {
  return std::make_unique<HostRowStore>(spec);
}

}  // namespace embank
