// A shard as kernels see it. These own nothing, and are passed by value.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/host_device.h"
#include "core/model/row_index.h"
#include "embank/data.h"

namespace embank::gpu {

// One line of the cache. A lookup reads the first 32 bytes, which settle a miss. A digest is a byte
// of the id's hash, and 0 in an empty entry; the id itself lies with the record.
struct alignas(128) Bucket {
  static constexpr unsigned kDigestWords = 3;
  static constexpr unsigned kEntries = 8 * kDigestWords;

  // The digests, and then the number of ids that found this bucket full and lie further on.
  std::uint64_t head[kDigestWords + 1];
  RowIndex row_indices[kEntries];
};
static_assert(sizeof(Bucket) == 128);

// Linear hashing over segments, each a table of its own with open addressing. There are 2^level
// segments, and the first `split` of them have been split in two.
struct IndexView {
  Bucket* const* segments = nullptr;  // Null while nothing has been reserved.
  std::uint32_t level = 0;
  std::uint32_t split = 0;
  std::uint32_t bucket_bits = 0;
  std::uint64_t salt = 0;
};

// A block has 2^block_bits rows: all their records, then their ids, spares and generations.
struct RecordsView {
  std::byte* const* blocks = nullptr;
  std::uint32_t block_bits = 0;
  std::uint32_t record_bytes = 0;
  std::uint32_t* rows = nullptr;  // How many are stored.
  Generation current = 1;         // The generation that a changed row gets.

  static constexpr std::size_t kExtraBytes = sizeof(Id) + sizeof(RowIndex) + sizeof(Generation);

  EMBANK_HOST_DEVICE std::byte* record(RowIndex row_index) const {
    return item(row_index, 0, record_bytes);
  }
  EMBANK_HOST_DEVICE Id& id(RowIndex row_index) const {
    return *reinterpret_cast<Id*>(item(row_index, record_bytes, sizeof(Id)));
  }
  // From position `*rows` on, these are the row indices that are free.
  EMBANK_HOST_DEVICE RowIndex& spare(std::uint32_t position) const {
    return *reinterpret_cast<RowIndex*>(
        item(position, record_bytes + sizeof(Id), sizeof(RowIndex)));
  }
  // 0 for a row index that is free.
  EMBANK_HOST_DEVICE Generation& generation(RowIndex row_index) const {
    const std::size_t before = record_bytes + sizeof(Id) + sizeof(RowIndex);
    return *reinterpret_cast<Generation*>(item(row_index, before, sizeof(Generation)));
  }

 private:
  EMBANK_HOST_DEVICE std::byte* item(RowIndex row_index, std::size_t before,
                                     std::size_t bytes) const {
    const std::size_t within = row_index & ((1U << block_bits) - 1);
    return blocks[row_index >> block_bits] + (before << block_bits) + within * bytes;
  }
};

struct TableView {
  IndexView index;
  RecordsView records;
};

}  // namespace embank::gpu
