#pragma once

#include <cstdint>
#include <span>

#include "base/pages.h"
#include "core/kernels/hash.h"
#include "core/kernels/id_kernels.h"

namespace embank {

// Maps any 64-bit id to a row index. A lookup usually reads one cache line.
//
// It grows by half, and moves a few buckets with each insertion, so no call stalls on a large
// table. Buckets are in hash order: the old table's pages are freed as the new one's are touched.
class IdIndex {
 public:
  std::size_t size() const { return size_; }
  std::size_t bytes() const { return table_.buckets() * sizeof(Bucket); }

  // Throws std::bad_alloc, and then every id is still there.
  void reserve(std::size_t total);

  static constexpr std::size_t kMaxBatch = 512;
  static constexpr std::size_t kMostBytesPerId = 24;  // Just after it has grown.

  // kNoRowIndex for an absent id. Takes at most kMaxBatch ids, whose cache misses overlap.
  void find(std::span<const Id> ids, RowIndex* row_indices) const;
  RowIndex find(Id id) const;

  // The id must be absent, and there must be room reserved.
  void insert(Id id, RowIndex row_index);

  // Returns the row index that the id had, or kNoRowIndex.
  RowIndex erase(Id id);

 private:
  using Bucket = IdBucket;

  // Open addressing over buckets.
  class Table {
   public:
    Table() = default;
    explicit Table(std::size_t buckets);

    std::size_t buckets() const { return buckets_; }
    std::size_t home(std::uint64_t hash) const { return (hash >> 32) * buckets_ >> 32; }
    std::size_t next(std::size_t bucket) const { return bucket + 1 == buckets_ ? 0 : bucket + 1; }
    Bucket& operator[](std::size_t bucket) const {
      return reinterpret_cast<Bucket*>(pages_.data())[bucket];
    }
    const Pages& pages() const { return pages_; }

    RowIndex find(Id id, std::size_t home) const;
    void insert(Id id, RowIndex row_index, std::size_t home) const;
    RowIndex erase(Id id, std::size_t home) const;

   private:
    Pages pages_;
    std::size_t buckets_ = 0;
  };

  std::uint64_t hash(Id id) const { return salted_hash(id, salt_); }
  const Table& table_for(std::uint64_t hash) const;
  const Bucket* after(const Bucket* bucket) const;
  void migrate(std::size_t buckets);
  void migrate_bucket(std::size_t home);

  std::uint64_t salt_ = process_salt();
  std::size_t size_ = 0;
  Table table_;
  Table old_table_;           // Has buckets only during growth.
  std::size_t migrated_ = 0;  // Ids whose old home is below this are in `table_`.
};

}  // namespace embank
