#include "core/kernels/hash.h"
#include "gpu/kernels/duplicates.h"
#include "gpu/kernels/features.cuh"

namespace embank::gpu {
namespace {

constexpr std::uint32_t kUnclaimed = 0xffffffff;

__global__ void check_kernel(Features features, std::uint32_t* flag) {
  for_own_features(features, [&](const FeatureView& feature) {
    bool bad = false;
    for_own_items(feature.vocabulary_size != 0 ? feature.count : 0, [&](std::size_t i) {
      bad = bad || static_cast<std::uint64_t>(feature.ids[i]) >= feature.vocabulary_size;
    });
    for_own_items(feature.weights != nullptr ? feature.count : 0,
                  [&](std::size_t i) { bad = bad || !is_finite(feature.weights[i]); });
    for_own_items(feature.offsets != nullptr ? feature.bags + 1 : 0, [&](std::size_t i) {
      const std::int64_t offset = feature.offsets[i];
      bad = bad || (i == 0 ? offset != 0 : offset < feature.offsets[i - 1]) ||
            (i == feature.bags && offset != std::int64_t{feature.count});
    });
    if (bad) raise_flag(flag);
  });
}

struct Entries {
  Id* ids;
  std::uint32_t* owners;
  std::uint32_t* leaders;  // One entry stands for all that have its id and owner.
  std::size_t count;
};

__global__ void flatten_kernel(Features features, Entries entries) {
  for_own_features(features, [&](const FeatureView& feature) {
    for_own_items(feature.count, [&](std::size_t i) {
      const Id id = feature.ids[i];
      entries.ids[feature.first_entry + i] = id;
      entries.owners[feature.first_entry + i] = feature.first_owner + shard_of(id, feature.shards);
    });
  });
}

// Whichever entry comes first claims a cell of `claims`, a hash table. No result depends on which.
__global__ void lead_kernel(Entries entries, std::uint32_t* claims, std::size_t mask,
                            std::uint64_t salt, std::uint32_t* order) {
  if (thread_number() >= entries.count) return;
  const auto entry = static_cast<std::uint32_t>(thread_number());
  const Id id = entries.ids[entry];
  const std::uint32_t owner = entries.owners[entry];
  order[entry] = entry;
  for (std::uint64_t at = derive_key(salt + owner, static_cast<std::uint64_t>(id));; ++at) {
    std::uint32_t& claim = claims[at & mask];
    // Looking first keeps the many entries of a hot id from queueing for one word.
    std::uint32_t leader = Atomic<std::uint32_t>(claim).load(kRelaxed);
    if (leader == kUnclaimed &&
        Atomic<std::uint32_t>(claim).compare_exchange_strong(leader, entry, kRelaxed)) {
      leader = entry;
    }
    if (entries.ids[leader] == id && entries.owners[leader] == owner) {
      entries.leaders[entry] = leader;
      return;
    }
  }
}

__global__ void owner_keys_kernel(Entries entries, Pairs sorted) {
  const std::size_t rank = thread_number();
  if (rank < entries.count) sorted.keys[rank] = entries.owners[sorted.values[rank]];
}

__global__ void heads_kernel(Entries entries, const std::uint32_t* order, std::uint32_t* heads) {
  const std::size_t rank = thread_number();
  if (rank >= entries.count) return;
  heads[rank] = rank == 0 || entries.leaders[order[rank]] != entries.leaders[order[rank - 1]];
}

__global__ void number_kernel(Entries entries, const std::uint32_t* order, SortedEntries sorted,
                              Id* ids, std::uint32_t* owner_ends) {
  if (thread_number() >= entries.count) return;
  const auto rank = static_cast<std::uint32_t>(thread_number());
  const std::uint32_t entry = order[rank];
  const std::uint32_t number = sorted.counted[rank] - 1;
  sorted.numbers[entry] = number;
  sorted.ranks[entry] = rank;
  if (rank == 0) sorted.starts[0] = 0;
  const bool last_of_all = rank + 1 == entries.count;
  if (!last_of_all && sorted.counted[rank + 1] == number + 1) return;
  sorted.starts[number + 1] = rank + 1;
  ids[number] = entries.ids[entry];
  const std::uint32_t owner = entries.owners[entry];
  if (last_of_all || entries.owners[order[rank + 1]] != owner) owner_ends[owner] = number + 1;
}

}  // namespace

void check_features(cudaStream_t stream, const Features& features, std::uint32_t* flag) {
  launch_on_features(check_kernel, stream, features, flag);
}

SortedEntries sort_entries(cudaStream_t stream, const Features& features, std::size_t entries,
                           std::size_t owners, bool sharded, Id* ids, std::uint32_t* owner_ends,
                           const Allocate& allocate) {
  const auto words = [&](std::size_t count) {
    return static_cast<std::uint32_t*>(allocate(count * sizeof(std::uint32_t)));
  };
  const auto bits_for = [](std::size_t count) { return static_cast<int>(std::bit_width(count)); };
  const Entries all{static_cast<Id*>(allocate(entries * sizeof(Id))), words(entries),
                    words(entries), entries};
  launch_on_features(flatten_kernel, stream, features, all);

  // Leaders are sorted in place of ids, because they have a third of the bits.
  const std::size_t claim_count = std::bit_ceil(entries + entries / 2 + 1);
  std::uint32_t* const claims = words(claim_count);
  check(cudaMemsetAsync(claims, 0xff, claim_count * sizeof(std::uint32_t), stream));
  Pairs other{words(entries), words(entries)};
  Pairs order{words(entries), words(entries)};
  launch(lead_kernel, stream, entries, all, claims, claim_count - 1, process_salt(), other.values);
  sort_pairs(stream, {all.leaders, other.values}, order, entries, bits_for(entries), allocate);
  if (sharded) {
    launch(owner_keys_kernel, stream, entries, all, order);
    sort_pairs(stream, order, other, entries, bits_for(owners), allocate);
    std::swap(order, other);
  }

  // The arrays that the sorts are done with serve again.
  const SortedEntries sorted{other.keys, other.values, order.keys, claims};
  launch(heads_kernel, stream, entries, all, order.values, other.keys);
  running_sums(stream, other.keys, sorted.counted, entries, allocate);
  launch(number_kernel, stream, entries, all, order.values, sorted, ids, owner_ends);
  return sorted;
}

}  // namespace embank::gpu
