#include "core/routing.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "core/errors.h"
#include "core/hash.h"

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

template <class Owner>
std::vector<Share> sort_by_owner(const Array<const Id>& ids, std::uint32_t shards, Owner owner_of) {
  const std::size_t count = ids.size();
  const auto owners = Array<std::uint32_t>::uninitialized(count);
  for (std::size_t i = 0; i < count; ++i) owners[i] = owner_of(ids[i]);
  std::vector<std::array<std::uint32_t, kStretches>> next(shards);
  side_by_side(owners, [&](std::size_t stretch, std::size_t, std::uint32_t owner) {
    ++next[owner][stretch];
  });

  const auto sorted = Array<Id>::uninitialized(count);
  const auto positions = Array<std::uint32_t>::uninitialized(count);
  std::vector<Share> shares(shards);
  std::uint32_t end = 0;
  for (std::uint32_t shard = 0; shard < shards; ++shard) {
    const std::uint32_t first = end;
    for (std::uint32_t& counter : next[shard]) end += std::exchange(counter, end);
    shares[shard] = {sorted.slice(first, end - first), positions.slice(first, end - first)};
  }

  const Array<std::uint32_t>& targets = owners;  // Each takes its owner's place.
  side_by_side(owners, [&](std::size_t stretch, std::size_t i, std::uint32_t owner) {
    targets[i] = next[owner][stretch]++;
  });
  side_by_side(targets, [&](std::size_t, std::size_t i, std::uint32_t target) {
    positions[target] = static_cast<std::uint32_t>(i);
  });
  for (std::size_t i = 0; i < count; ++i) sorted[i] = ids[positions[i]];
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

std::vector<Share> route(const Array<const Id>& ids, std::uint32_t shards, std::uint32_t bits) {
  if (shards == 1) return {Share{ids, {}}};
  return sort_by_owner(ids, shards, [=](Id id) { return shard_of(id, shards, bits); });
}

std::vector<Share> route(const Array<const Id>& ids, const TableSpec& spec, Seat seat,
                         ForeignIds foreign) {
  const std::uint32_t shards = spec.shards.value();
  const std::uint32_t bits = partition_bits(spec);
  if (seat.is_alone()) return route(ids, shards, bits);
  // Other nodes' ids go to one more share.
  const auto owner_of = [=](Id id) {
    return std::min(shard_of(id, shards * seat.nodes, bits) - seat.node * shards, shards);
  };
  if (shards == 1 && std::ranges::none_of(ids, owner_of)) return route(ids, 1);
  std::vector<Share> shares = sort_by_owner(ids, shards + 1, owner_of);
  if (foreign == ForeignIds::refuse && !shares.back().ids.empty()) {
    throw invalid_argument("id ", shares.back().ids[0], " belongs to another node");
  }
  shares.pop_back();
  return shares;
}

}  // namespace embank
