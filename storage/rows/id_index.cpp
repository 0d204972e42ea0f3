#include "storage/rows/id_index.h"

#include <algorithm>
#include <bit>

#include "base/assert.h"

namespace embank {
namespace {

constexpr std::size_t kIdsPerBucket = 4;  // Of five entries: the most that a table is filled.
constexpr std::size_t kFewestBuckets = 64;
// The old table takes insertions until it is gone. At this pace it fills by 5% at most.
constexpr std::size_t kBucketsMovedPerInsert = 4;

// The entry in use that has the id, or kEntries. No branch depends on the data.
unsigned entry_in_bucket(const IdBucket& bucket, Id id) {
  unsigned matches = 0;
  for (unsigned i = 0; i < IdBucket::kEntries; ++i) matches |= (bucket.ids[i] == id ? 1U : 0U) << i;
  return std::countr_zero((matches & ((1U << bucket.count) - 1)) | 1U << IdBucket::kEntries);
}

}  // namespace

IdIndex::Table::Table(std::size_t buckets)
    : pages_(Pages::packed(buckets * sizeof(Bucket), Pages::Children::lack)), buckets_(buckets) {}

RowIndex IdIndex::Table::find(Id id, std::size_t home) const {
  // Removals can leave every bucket passed, so the walk needs a bound of its own.
  for (std::size_t at = home, left = buckets_; left > 0; at = next(at), --left) {
    const Bucket& bucket = (*this)[at];
    if (const unsigned entry = entry_in_bucket(bucket, id); entry != Bucket::kEntries)
      return ~bucket.marks[entry];
    if (bucket.passed == 0) break;
  }
  return kNoRowIndex;
}

void IdIndex::Table::insert(Id id, RowIndex row_index, std::size_t home) const {
  std::size_t at = home;
  for (; (*this)[at].count == Bucket::kEntries; at = next(at)) ++(*this)[at].passed;
  Bucket& bucket = (*this)[at];
  bucket.ids[bucket.count] = id;
  bucket.marks[bucket.count] = ~row_index;
  ++bucket.count;
}

RowIndex IdIndex::Table::erase(Id id, std::size_t home) const {
  std::size_t at = home;
  unsigned entry = entry_in_bucket((*this)[at], id);
  for (std::size_t left = buckets_; entry == Bucket::kEntries; --left) {
    if ((*this)[at].passed == 0 || left == 0) return kNoRowIndex;
    at = next(at);
    entry = entry_in_bucket((*this)[at], id);
  }
  for (std::size_t passed = home; passed != at; passed = next(passed)) --(*this)[passed].passed;
  Bucket& bucket = (*this)[at];
  const RowIndex row_index = ~bucket.marks[entry];
  --bucket.count;
  bucket.ids[entry] = bucket.ids[bucket.count];
  bucket.marks[entry] = bucket.marks[bucket.count];
  bucket.marks[bucket.count] = 0;
  return row_index;
}

const IdIndex::Table& IdIndex::table_for(std::uint64_t hash) const {
  return old_table_.buckets() > 0 && old_table_.home(hash) >= migrated_ ? old_table_ : table_;
}

void IdIndex::reserve(std::size_t total) {
  const std::size_t needed = (total + kIdsPerBucket - 1) / kIdsPerBucket;
  if (needed <= table_.buckets()) return;
  Table larger(std::max({needed, table_.buckets() + table_.buckets() / 2, kFewestBuckets}));
  migrate(old_table_.buckets());
  old_table_ = std::exchange(table_, std::move(larger));
  migrated_ = 0;
  // A small table is moved at once: it might see no more insertions, and lookups would pay.
  if (old_table_.pages().size() < kHugePage) migrate(old_table_.buckets());
}

void IdIndex::migrate(std::size_t buckets) {
  constexpr std::size_t kBucketsPerPage = kHugePage / sizeof(Bucket);
  for (; buckets > 0 && migrated_ < old_table_.buckets(); --buckets) {
    migrate_bucket(migrated_++);
    // The first page stays, for the entries that wrapped round from the end.
    if (migrated_ % kBucketsPerPage == 0 && migrated_ > kBucketsPerPage) {
      old_table_.pages().release(migrated_ * sizeof(Bucket) - kHugePage, kHugePage);
    }
  }
  if (migrated_ == old_table_.buckets()) {
    old_table_ = Table();
    migrated_ = 0;
  }
}

void IdIndex::migrate_bucket(std::size_t home) {
  for (std::size_t at = home, left = old_table_.buckets(); left > 0;
       at = old_table_.next(at), --left) {
    const Bucket bucket = old_table_[at];  // A copy, because erasing reorders the entries.
    for (unsigned entry = 0; entry < bucket.count; ++entry) {
      const Id id = bucket.ids[entry];
      if (old_table_.home(hash(id)) != home) continue;
      table_.insert(id, old_table_.erase(id, home), table_.home(hash(id)));
    }
    if (bucket.passed == 0) break;
  }
}

const IdBucket* IdIndex::after(const Bucket* bucket) const {
  for (const Table* table : {&table_, &old_table_}) {
    if (table->buckets() > 0 && bucket == &(*table)[table->buckets() - 1]) return &(*table)[0];
  }
  return bucket + 1;
}

void IdIndex::find(std::span<const Id> ids, RowIndex* row_indices) const {
  EMBANK_ASSERT(ids.size() <= kMaxBatch);
  if (size_ == 0) {
    std::fill_n(row_indices, ids.size(), kNoRowIndex);
    return;
  }
  const std::size_t count = ids.size();
  std::array<const Bucket*, kMaxBatch> homes;
  const auto locate = [&](auto table_of) {
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint64_t bits = hash(ids[i]);
      const Table& table = table_of(bits);
      homes[i] = &table[table.home(bits)];
    }
  };
  if (old_table_.buckets() == 0) {
    locate([&](std::uint64_t) -> const Table& { return table_; });
  } else {
    locate([&](std::uint64_t bits) -> const Table& { return table_for(bits); });
  }

  probe_buckets(homes.data(), ids, row_indices);

  // The few ids that may lie further on get passes of their own, one bucket further each time.
  std::array<std::uint16_t, kMaxBatch> unsettled;
  std::size_t left = 0;
  for (std::size_t i = 0; i < count; ++i) {
    unsettled[left] = static_cast<std::uint16_t>(i);
    left += row_indices[i] == kNoRowIndex ? 1 : 0;
  }
  constexpr int kMostPasses = 8;
  for (int pass = 0; left > 0 && pass < kMostPasses; ++pass) {
    std::array<Id, kMaxBatch> sought;
    std::array<const Bucket*, kMaxBatch> buckets;
    std::size_t kept = 0;
    for (const std::uint16_t i : std::span(unsettled.data(), left)) {
      const bool goes_on = (row_indices[i] == kNoRowIndex) & (homes[i]->passed > 0);
      buckets[kept] = homes[i] = after(homes[i]);
      sought[kept] = ids[i];
      unsettled[kept] = i;
      kept += goes_on ? 1 : 0;
    }
    left = kept;
    std::array<RowIndex, kMaxBatch> found;
    probe_buckets(buckets.data(), {sought.data(), left}, found.data());
    for (std::size_t k = 0; k < left; ++k) row_indices[unsettled[k]] = found[k];
  }
  for (const std::size_t i : std::span(unsettled.data(), left)) row_indices[i] = find(ids[i]);
}

RowIndex IdIndex::find(Id id) const {
  const Table& table = table_for(hash(id));
  return table.find(id, table.home(hash(id)));
}

void IdIndex::insert(Id id, RowIndex row_index) {
  if (old_table_.buckets() > 0) migrate(kBucketsMovedPerInsert);
  const Table& table = table_for(hash(id));
  table.insert(id, row_index, table.home(hash(id)));
  ++size_;
}

RowIndex IdIndex::erase(Id id) {
  if (size_ == 0) return kNoRowIndex;
  const Table& table = table_for(hash(id));
  const RowIndex row_index = table.erase(id, table.home(hash(id)));
  if (row_index != kNoRowIndex) --size_;
  return row_index;
}

}  // namespace embank
