#include "core/routing.h"

#include <numeric>

#include "core/hash.h"

namespace embank {

std::vector<Share> route(const Array<const Id>& ids, std::uint32_t shards) {
  if (shards == 1) return {{ids, {}}};

  const std::size_t count = ids.size();
  const auto owners = Array<std::uint16_t>::uninitialized(count);
  std::vector<std::uint32_t> next(shards + 1);
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint32_t owner = shard_of(ids[i], shards);
    owners[i] = static_cast<std::uint16_t>(owner);
    ++next[owner + 1];
  }
  std::partial_sum(next.begin(), next.end(), next.begin());

  const auto sorted = Array<Id>::uninitialized(count);
  const auto positions = Array<std::uint32_t>::uninitialized(count);
  std::vector<Share> shares(shards);
  for (std::uint32_t shard = 0; shard < shards; ++shard) {
    const std::size_t size = next[shard + 1] - next[shard];
    shares[shard] = {sorted.slice(next[shard], size), positions.slice(next[shard], size)};
  }
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint32_t target = next[owners[i]]++;
    sorted[target] = ids[i];
    positions[target] = static_cast<std::uint32_t>(i);
  }
  return shares;
}

}  // namespace embank
