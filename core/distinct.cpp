#include "core/distinct.h"

#include <bit>
#include <cstring>

#include "core/errors.h"
#include "core/hash.h"
#include "core/routing.h"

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

  const auto table = Array<std::uint32_t>::uninitialized(table_size(total));
  std::memset(table.data(), 0xff, table.size_bytes());
  const std::size_t mask = table.size() - 1;
  const auto ids = Array<Id>::uninitialized(total);
  const auto numbers = Array<std::uint32_t>::uninitialized(total);
  const std::uint64_t salt = process_salt();

  std::uint32_t* next_number = numbers.data();
  std::uint32_t count = 0;
  for (const auto batch : batches) {
    for (const Id id : batch) {
      // The id is written as if it were new, so that new and known ids take the same branches.
      ids[count] = id;
      std::size_t slot = mix64(static_cast<std::uint64_t>(id) ^ salt) & mask;
      std::uint32_t number = std::min(table[slot], count);
      while (ids[number] != id) {
        slot = (slot + 1) & mask;
        number = std::min(table[slot], count);
      }
      table[slot] = number;
      *next_number++ = number;
      count += number == count ? 1 : 0;
    }
  }
  static_assert(kEmpty > kMaxBatchIds, "an empty slot must compare above every number");
  return {ids.slice(0, count), numbers};
}

}  // namespace embank
