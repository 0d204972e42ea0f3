#include "core/kernels/distinct.h"

#include <bit>
#include <cstring>

#include "core/cluster/routing.h"
#include "core/kernels/hash.h"
#include "core/model/errors.h"

namespace embank {
namespace {

constexpr std::uint32_t kEmpty = 0xffffffff;

// A sparse table has few collisions, whose branches are the main cost while it fits in the cache.
std::size_t table_size(std::size_t ids) {
  constexpr std::size_t kCachedIds = 16384;
  return std::bit_ceil(ids <= kCachedIds ? ids * 4 : ids + ids / 2);
}

}  // namespace

Distinct find_distinct(std::span<const std::span<const Id>> batches) {
  std::size_t total = 0;
  for (const auto batch : batches) total += batch.size();
  if (total == 0) return {};
  if (total > kMaxBatchIds) {
    throw invalid_argument("a call may hold at most ", kMaxBatchIds, " ids of one table");
  }

  const auto all = Array<Id>::uninitialized(total);
  Id* end = all.data();
  for (const auto batch : batches) end = std::copy(batch.begin(), batch.end(), end);

  // First, numbers[i] is where id i first appears. The loops are short and have few branches that
  // depend on the data, which matters more here than passing over the ids several times.
  const auto numbers = Array<std::uint32_t>::uninitialized(total);
  const auto table = Array<std::uint32_t>::uninitialized(table_size(total));
  std::memset(table.data(), 0xff, table.size_bytes());
  const std::size_t mask = table.size() - 1;
  const std::uint64_t salt = process_salt();
  for (std::size_t i = 0; i < total; ++i) numbers[i] = (salted_hash(all[i], salt) >> 32) & mask;
  // Going backward leaves each slot with the earliest id that hashes to it.
  for (std::size_t i = total; i-- > 0;) table[numbers[i]] = static_cast<std::uint32_t>(i);
  for (std::size_t i = 0; i < total; ++i) {
    std::size_t slot = numbers[i];
    while (all[table[slot]] != all[i]) {
      slot = (slot + 1) & mask;
      if (table[slot] == kEmpty) table[slot] = static_cast<std::uint32_t>(i);
    }
    numbers[i] = table[slot];
  }

  // Then first appearances are counted. An id's number is the count at its first appearance.
  std::uint32_t* const count_at = table.data();
  std::uint32_t count = 0;
  for (std::size_t i = 0; i < total; ++i) {
    count_at[i] = count;
    all[count] = all[i];
    count += numbers[i] == i ? 1 : 0;
  }
  for (std::uint32_t& number : numbers) number = count_at[number];
  return {all.slice(0, count), numbers};
}

bool seem_distinct(std::span<const Id> ids) {
  constexpr std::size_t kFewestSampled = 4096;
  // With a quarter of the ids, a sample has about a sixteenth of the pairs that are alike.
  const std::size_t gap = ids.size() < kFewestSampled ? 1 : 4;
  const auto sample = Array<Id>::uninitialized(ids.size());
  std::size_t size = 0;
  // Uneven steps, because repeats often lie side by side, or at even distances.
  for (std::size_t i = 0; i < ids.size(); i += 1 + (gap > 1 ? mix64(size) % 7 : 0)) {
    sample[size++] = ids[i];
  }
  const std::span<const Id> taken(sample.data(), size);
  const std::size_t repeats = size - find_distinct({&taken, 1}).ids.size();
  return repeats * gap * gap * 8 <= ids.size();
}

}  // namespace embank
