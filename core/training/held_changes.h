// The limit on the memory of changes that wait for something else to arrive.
#pragma once

#include <algorithm>
#include <map>

#include "embank/jobs.h"

namespace embank {

struct HeldChange {
  std::uint64_t bytes = 0;
  std::optional<Round> round;  // The one that its push names.
};

// How many jobs may fill their rounds beyond the limit. With only one, two nodes of a cluster could
// each choose another job, and neither round would fill.
inline constexpr std::ptrdiff_t kMostJobsBeyondLimit = 4;

// Whether `next` may join `held`, which maps to HeldChanges that have `bytes` in all.
//
// They may come to `limit`, and beyond it the largest may be there once for each of `ranks`. So a
// change of any size gets in, small ones pass beside it, and a sync round can always fill. For the
// few jobs that hold the most, each rank that has nothing here may add one push too.
template <class Held>
bool has_room_among(const Held& held, std::uint64_t bytes, const HeldChange& next,
                    std::uint64_t limit, std::uint32_t ranks) {
  const std::uint64_t total = bytes + next.bytes;
  if (total <= limit) return true;
  std::uint64_t largest = next.bytes;
  std::map<std::uint64_t, std::uint64_t> bytes_of_job;
  bool holds_rank = false;
  for (const auto& each : held) {
    const HeldChange& change = each.second;
    largest = std::max(largest, change.bytes);
    if (!change.round || !next.round) continue;
    bytes_of_job[change.round->job] += change.bytes;
    holds_rank |= change.round->job == next.round->job && change.round->rank == next.round->rank;
  }
  if (total - limit <= largest * ranks) return true;
  if (!next.round || holds_rank) return false;
  const auto own = bytes_of_job.find(next.round->job);
  if (own == bytes_of_job.end()) return false;
  const auto holds_more = [&](const auto& job) { return job.second > own->second; };
  return std::ranges::count_if(bytes_of_job, holds_more) < kMostJobsBeyondLimit;
}

}  // namespace embank
