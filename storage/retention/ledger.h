#pragma once

#include <algorithm>

#include "core/kernels/selection.h"
#include "core/model/errors.h"
#include "storage/rows/block_array.h"
#include "storage/rows/id_index.h"
#include "storage/rows/place_pool.h"
#include "storage/rows/row_store.h"

namespace embank {

// An entry for each id that has a row or is pending. It keeps its place for as long as it is there.
class Ledger {
 public:
  struct Entry {
    enum class Kind : std::uint32_t { free, pending, row };

    Id id;
    std::uint64_t step;  // The clock at a row's last change, or at a pending id's first.
    // A pending id's count. For a row, its place in the store of rows, or kNoPlace if not known.
    std::uint32_t number;
    Kind kind : 2;
    std::uint32_t mark : 29;        // Changes whenever its Filing becomes void.
    std::uint32_t is_on_wheel : 1;  // Of the place, whoever has it.
    Generation changed;
    Generation born;

    bool is_row() const { return kind == Kind::row; }
    bool is_free() const { return kind == Kind::free; }

    // A count of 0 stands for a row.
    void set(std::uint64_t clock, std::uint32_t count, Generation generation) {
      step = clock;
      number = count > 0 ? count : kNoPlace;
      kind = count > 0 ? Kind::pending : Kind::row;
      changed = generation;
    }
  };
  static_assert(sizeof(Entry) == 32);

  // An entry in a queue. It is not taken out when the entry changes, but skipped later.
  struct Filing {
    Place place = kNoPlace;
    std::uint32_t mark = 0;
  };

  std::size_t size() const { return index_.size(); }
  std::size_t places() const { return pool_.end(); }
  std::size_t bytes() const { return places() * sizeof(Entry) + index_.bytes(); }

  // With that many more entries, and a place for each in an expiry wheel.
  Footprint footprint(std::size_t more) const {
    constexpr std::size_t kSmallParts = IdIndex::kMostBytesPerId + 2 * sizeof(Place);
    const std::size_t most = std::max(size() + more, places());
    return {(size() + more) * (sizeof(Entry) + kSmallParts),
            entries_.bytes_for(most) + most * kSmallParts};
  }

  Entry& operator[](std::size_t place) const {
    return *reinterpret_cast<Entry*>(entries_.at(place));
  }
  // Inlined by force: GCC removes a call to a function that only prefetches.
  [[gnu::always_inline]] void prefetch(Place place) const {
    __builtin_prefetch(entries_.at(place));
  }
  Place find(Id id) const { return index_.find(id); }
  bool holds(Filing filing) const { return (*this)[filing.place].mark == filing.mark; }

  // Calls visit(i, the place of ids[i] or kNoPlace). A place may have been looked up before the
  // visits to earlier ids.
  template <class Visit>
  void for_each(std::span<const Id> ids, Visit visit) const {
    constexpr std::size_t kAhead = 48;
    std::array<Place, IdIndex::kMaxBatch + kAhead> places;
    for (std::size_t first = 0; first < ids.size(); first += IdIndex::kMaxBatch) {
      const std::size_t count = std::min(IdIndex::kMaxBatch, ids.size() - first);
      index_.find(ids.subspan(first, count), places.data());
      std::fill_n(places.begin() + count, kAhead, kNoPlace);
      for (std::size_t i = 0; i < kAhead; ++i) {
        if (places[i] != kNoPlace) prefetch(places[i]);
      }
      for (std::size_t i = 0; i < count; ++i) {
        if (places[i + kAhead] != kNoPlace) prefetch(places[i + kAhead]);
        visit(first + i, places[i]);
      }
    }
  }

  // Throws Error or std::bad_alloc, and then nothing has changed.
  void reserve(std::size_t more) {
    if (size() + more > kNoPlace) throw shard_is_full();
    entries_.reserve(size() + more, places());
    pool_.reserve(size() + more);
    index_.reserve(size() + more);
  }

  // The caller must set() the entry.
  Place add(Id id, Generation generation) {
    const Place place = pool_.take();
    Entry& entry = (*this)[place];
    if (const Place soon = pool_.upcoming(); soon != kNoPlace) prefetch(soon);
    entry.id = id;
    entry.born = generation;
    index_.insert(id, place);
    return place;
  }

  void erase(Place place) {
    Entry& entry = (*this)[place];
    index_.erase(entry.id);
    pool_.give_back(place);
    entry.kind = Entry::Kind::free;
    ++entry.mark;
  }

 private:
  IdIndex index_;
  BlockArray entries_{sizeof(Entry)};  // They start as zeros.
  PlacePool pool_;
};

}  // namespace embank
