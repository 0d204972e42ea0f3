#include "core/cluster/routing.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <utility>

#include "core/kernels/id_kernels.h"

namespace embank {
namespace {

// A counter in memory takes several cycles to step. So a batch is walked as this many stretches
// side by side, each with counters of its own.
constexpr std::size_t kStretches = 4;

// Calls visit(stretch, i, values[i]). Within a stretch, i rises.
template <class Visit>
void side_by_side(std::span<const std::uint32_t> values, Visit visit) {
  const std::size_t length = values.size() / kStretches;
  for (std::size_t i = 0; i < length; ++i) {
    std::array<std::uint32_t, kStretches> loaded{};
    for (std::size_t s = 0; s < kStretches; ++s) loaded[s] = values[s * length + i];
    for (std::size_t s = 0; s < kStretches; ++s) visit(s, s * length + i, loaded[s]);
  }
  for (std::size_t i = kStretches * length; i < values.size(); ++i)
    visit(kStretches - 1, i, values[i]);
}

// The two sorts below write the positions of each owner's ids in turn, and give how many each has.
using Sizes = std::vector<std::size_t>;

Sizes sort_by_scanning(std::span<const std::uint32_t> owners, std::uint32_t shards,
                       std::uint32_t* positions) {
  Sizes sizes(shards);
  for (std::uint32_t shard = 0; shard < shards; ++shard) {
    sizes[shard] = find_positions(owners, shard, positions);
    positions += sizes[shard];
  }
  return sizes;
}

Sizes sort_by_counting(std::span<std::uint32_t> owners, std::uint32_t shards,
                       std::uint32_t* positions) {
  std::vector<std::array<std::uint32_t, kStretches>> next(shards);
  side_by_side(owners, [&](std::size_t stretch, std::size_t, std::uint32_t owner) {
    ++next[owner][stretch];
  });
  Sizes sizes(shards);
  std::uint32_t end = 0;
  for (std::uint32_t shard = 0; shard < shards; ++shard) {
    const std::uint32_t first = end;
    for (std::uint32_t& counter : next[shard]) end += std::exchange(counter, end);
    sizes[shard] = end - first;
  }
  const std::span<std::uint32_t> targets = owners;  // Each takes its owner's place.
  side_by_side(owners, [&](std::size_t stretch, std::size_t i, std::uint32_t owner) {
    targets[i] = next[owner][stretch]++;
  });
  side_by_side(targets, [&](std::size_t, std::size_t i, std::uint32_t target) {
    positions[target] = static_cast<std::uint32_t>(i);
  });
  return sizes;
}

Array<std::uint32_t> shards_of(std::span<const Id> ids, std::uint32_t shards, std::uint32_t bits) {
  auto owners = Array<std::uint32_t>::uninitialized(ids.size());
  find_shards(ids, shards, bits, owners.data());
  return owners;
}

struct Sorted {
  RoutedIds all;
  Sizes sizes;
};

// It may overwrite `owners`.
Sorted sort_by_owner(std::span<const Id> ids, std::span<std::uint32_t> owners,
                     std::uint32_t shards) {
  constexpr std::uint32_t kMostScans = 16;
  const auto positions = Array<std::uint32_t>::uninitialized(ids.size() + kPositionsSlack);
  Sizes sizes = shards <= kMostScans ? sort_by_scanning(owners, shards, positions.data())
                                     : sort_by_counting(owners, shards, positions.data());
  const auto sorted = Array<Id>::uninitialized(ids.size());
  std::transform(positions.begin(), positions.begin() + ids.size(), sorted.begin(),
                 [ids](std::uint32_t position) { return ids[position]; });
  return {RoutedIds{sorted, positions.slice(0, ids.size())}, std::move(sizes)};
}

std::vector<RoutedIds> cut_up(const Sorted& sorted) {
  std::vector<RoutedIds> shares;
  shares.reserve(sorted.sizes.size());
  std::size_t first = 0;
  for (const std::size_t size : sorted.sizes) {
    shares.push_back({sorted.all.ids.slice(first, size), sorted.all.positions.slice(first, size)});
    first += size;
  }
  return shares;
}

}  // namespace

std::uint32_t partition_bits(const TableSpec& spec) {
  constexpr std::uint64_t kFewestRows = 1024;
  constexpr std::uint64_t kFewestPending = 256;
  std::uint64_t most = kPartitions;
  if (spec.max_rows) most = std::min(most, *spec.max_rows / kFewestRows);
  if (spec.admit_after > 1) most = std::min(most, spec.max_pending / kFewestPending);
  return static_cast<std::uint32_t>(std::bit_width(most / 2));
}

std::vector<RoutedIds> route(const Array<const Id>& ids, std::uint32_t shards, std::uint32_t bits) {
  if (shards == 1) return {RoutedIds{ids, {}}};
  const Array<std::uint32_t> owners = shards_of(ids, shards, bits);
  return cut_up(sort_by_owner(ids, owners, shards));
}

Distinct order_by_shard(Distinct distinct, std::uint32_t shards, std::uint32_t bits) {
  if (shards == 1 || distinct.ids.empty()) return distinct;
  const Array<std::uint32_t> owners = shards_of(distinct.ids, shards, bits);
  const RoutedIds sorted = sort_by_owner(distinct.ids, owners, shards).all;
  const Array<std::uint32_t>& new_number = owners;
  for (std::uint32_t i = 0; i < owners.size(); ++i) new_number[sorted.positions[i]] = i;
  const auto numbers = Array<std::uint32_t>::uninitialized(distinct.numbers.size());
  std::ranges::transform(distinct.numbers, numbers.begin(),
                         [&](std::uint32_t number) { return new_number[number]; });
  return {sorted.ids, numbers};
}

std::vector<RoutedIds> route_some(const Array<const Id>& ids, std::uint32_t shards,
                                  std::uint32_t first, std::uint32_t count, std::uint32_t bits) {
  const Array<std::uint32_t> owners = shards_of(ids, shards, bits);
  for (std::uint32_t& owner : owners) owner = std::min(owner - first, count);
  if (count == 1 && std::ranges::none_of(owners, std::identity())) return {RoutedIds{ids, {}}, {}};
  return cut_up(sort_by_owner(ids, owners, count + 1));
}

}  // namespace embank
