#include "storage/id_index.h"

#include <algorithm>
#include <bit>

#include "core/hash.h"

namespace embank {
namespace {

constexpr std::size_t kIdsPerBucket = 4;  // Of five entries: the most that a table is filled.
constexpr std::size_t kFewestBuckets = 64;
// The old table takes insertions until it is gone. At this pace it fills by 5% at most.
constexpr std::size_t kBucketsMovedPerInsert = 4;

}  // namespace

unsigned IdIndex::Bucket::match(Id id) const {
  unsigned matches = 0;
  for (unsigned i = 0; i < kEntries; ++i) matches |= (ids[i] == id ? 1U : 0U) << i;
  return std::countr_zero((matches & ((1U << count) - 1)) | 1U << kEntries);
}

IdIndex::Table::Table(std::size_t buckets) : pages_(buckets * sizeof(Bucket)), buckets_(buckets) {
  pages_.hide_from_children();
}

std::size_t IdIndex::Table::home(std::uint64_t hash) const {
  return (hash >> 32) * buckets_ >> 32;
}

Place IdIndex::Table::find(Id id, std::size_t home) const {
  // Removals can leave every bucket passed, so the walk needs a bound of its own.
  for (std::size_t at = home, left = buckets_; left > 0; at = next(at), --left) {
    const Bucket& bucket = (*this)[at];
    if (const unsigned entry = bucket.match(id); entry < Bucket::kEntries) {
      return bucket.places[entry];
    }
    if (bucket.passed == 0) break;
  }
  return kNoPlace;
}

void IdIndex::Table::insert(Id id, Place place, std::size_t home) const {
  std::size_t at = home;
  for (; (*this)[at].count == Bucket::kEntries; at = next(at)) ++(*this)[at].passed;
  Bucket& bucket = (*this)[at];
  bucket.ids[bucket.count] = id;
  bucket.places[bucket.count] = place;
  ++bucket.count;
}

Place IdIndex::Table::erase(Id id, std::size_t home) const {
  const Place place = find(id, home);
  if (place == kNoPlace) return place;
  std::size_t at = home;
  for (; (*this)[at].match(id) == Bucket::kEntries; at = next(at)) --(*this)[at].passed;
  Bucket& bucket = (*this)[at];
  const unsigned entry = bucket.match(id);
  --bucket.count;
  bucket.ids[entry] = bucket.ids[bucket.count];
  bucket.places[entry] = bucket.places[bucket.count];
  return place;
}

IdIndex::IdIndex() : salt_(process_salt()) {}

std::size_t IdIndex::bytes() const {
  return table_.buckets() * sizeof(Bucket);
}

std::uint64_t IdIndex::hash(Id id) const {
  return mix64(static_cast<std::uint64_t>(id) ^ salt_);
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

void IdIndex::find(std::span<const Id> ids, Place* places) const {
  if (size_ == 0) {
    std::fill_n(places, ids.size(), kNoPlace);
    return;
  }
  std::array<const Bucket*, kMaxBatch> homes;
  constexpr std::size_t kAhead = 24;
  const auto locate = [&](std::size_t i) {
    const std::uint64_t bits = hash(ids[i]);
    const Table& table = table_for(bits);
    homes[i] = &table[table.home(bits)];
    __builtin_prefetch(homes[i]);
  };
  for (std::size_t i = 0; i < std::min(kAhead, ids.size()); ++i) locate(i);

  // The few ids that may lie beyond their home wait for a second pass, by which time the next
  // bucket has arrived. This pass then has no branch that depends on the data.
  std::array<std::uint16_t, kMaxBatch> unsettled;
  std::size_t unsettled_count = 0;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (i + kAhead < ids.size()) locate(i + kAhead);
    const Bucket& bucket = *homes[i];
    const unsigned entry = bucket.match(ids[i]);
    const unsigned missed = entry == Bucket::kEntries ? 1 : 0;
    const unsigned further = missed & (bucket.passed > 0 ? 1U : 0U);
    places[i] = bucket.places[entry - missed] | (missed * kNoPlace);
    __builtin_prefetch(&bucket + further);
    unsettled[unsettled_count] = static_cast<std::uint16_t>(i);
    unsettled_count += further;
  }
  for (const std::size_t i : std::span(unsettled.data(), unsettled_count)) places[i] = find(ids[i]);
}

Place IdIndex::find(Id id) const {
  const Table& table = table_for(hash(id));
  return table.find(id, table.home(hash(id)));
}

void IdIndex::insert(Id id, Place place) {
  if (old_table_.buckets() > 0) migrate(kBucketsMovedPerInsert);
  const Table& table = table_for(hash(id));
  table.insert(id, place, table.home(hash(id)));
  ++size_;
}

Place IdIndex::erase(Id id) {
  const Table& table = table_for(hash(id));
  const Place place = table.erase(id, table.home(hash(id)));
  if (place != kNoPlace) --size_;
  return place;
}

}  // namespace embank
