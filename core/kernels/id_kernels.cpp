#include "core/kernels/id_kernels.h"

#include <algorithm>
#include <bit>

#include "core/kernels/hash.h"

// Highway reads this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/kernels/id_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace embank::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// The compiler turns this into vectors, where the instruction set can multiply them.
void find_shards(std::span<const Id> ids, std::uint32_t shards, std::uint32_t partition_bits,
                 std::uint32_t* out) {
  for (std::size_t i = 0; i < ids.size(); ++i) out[i] = shard_of(ids[i], shards, partition_bits);
}

std::size_t find_positions(std::span<const std::uint32_t> values, std::uint32_t wanted,
                           std::uint32_t* out) {
  const hn::CappedTag<std::uint32_t, kPositionsSlack> tag;
  std::size_t found = 0;
  std::uint32_t i = 0;
  for (; i + hn::Lanes(tag) <= values.size(); i += hn::Lanes(tag)) {
    const auto matches = hn::LoadU(tag, values.data() + i) == hn::Set(tag, wanted);
    hn::StoreU(hn::Compress(hn::Iota(tag, 0) + hn::Set(tag, i), matches), tag, out + found);
    found += hn::CountTrue(tag, matches);
  }
  for (; i < values.size(); ++i) {
    out[found] = i;
    found += values[i] == wanted ? 1 : 0;
  }
  return found;
}

// No branch depends on the data.
HWY_INLINE RowIndex probe_bucket(const IdBucket& bucket, Id id) {
  constexpr unsigned kAll = (1U << IdBucket::kEntries) - 1;
  constexpr unsigned kLast = 1U << (IdBucket::kEntries - 1);
  const hn::CappedTag<Id, sizeof(IdBucket) / sizeof(Id)> tag;
  const auto* const words = reinterpret_cast<const Id*>(&bucket);
  unsigned matches = 0;
  for (std::size_t first = 0; first < IdBucket::kEntries; first += hn::MaxLanes(tag)) {
    std::array<std::uint8_t, 8> bits{};
    hn::StoreMaskBits(tag, hn::Load(tag, words + first) == hn::Set(tag, id), bits.data());
    matches |= unsigned{bits[0]} << first;
  }
  const std::uint32_t is_there = 0U - ((matches & kAll) != 0 ? 1U : 0U);
  return ~(bucket.marks[std::countr_zero(matches | kLast)] & is_there);
}

void probe_buckets(const IdBucket* const* buckets, std::span<const Id> ids, RowIndex* row_indices) {
  constexpr std::size_t kAhead = 96;
  for (std::size_t i = 0; i < std::min(kAhead, ids.size()); ++i) __builtin_prefetch(buckets[i]);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (i + kAhead < ids.size()) __builtin_prefetch(buckets[i + kAhead]);
    row_indices[i] = probe_bucket(*buckets[i], ids[i]);
  }
}

}  // namespace
}  // namespace embank::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace embank {

HWY_EXPORT(find_shards);
HWY_EXPORT(find_positions);
HWY_EXPORT(probe_buckets);

void find_shards(std::span<const Id> ids, std::uint32_t shards, std::uint32_t partition_bits,
                 std::uint32_t* out) {
  HWY_DYNAMIC_DISPATCH(find_shards)(ids, shards, partition_bits, out);
}

std::size_t find_positions(std::span<const std::uint32_t> values, std::uint32_t wanted,
                           std::uint32_t* out) {
  return HWY_DYNAMIC_DISPATCH(find_positions)(values, wanted, out);
}

void probe_buckets(const IdBucket* const* buckets, std::span<const Id> ids, RowIndex* row_indices) {
  HWY_DYNAMIC_DISPATCH(probe_buckets)(buckets, ids, row_indices);
}

}  // namespace embank
#endif
