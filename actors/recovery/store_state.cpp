#include "actors/recovery/store_state.h"

namespace embank {

// So that a restore reads at most about three times the rows, and opens few files.
Base Base::of(const CheckpointChain& chain) {
  constexpr std::size_t kMostIncrements = 16;
  std::uint64_t added = 0;
  for (const StoredCheckpoint& link : std::span(chain.links()).subspan(1)) {
    added += link.manifest.row_count();
  }
  const bool outgrown = added > 0 && added >= chain.links().front().manifest.row_count();
  return {chain.newest().directory, chain.newest().manifest.version,
          outgrown || chain.links().size() > kMostIncrements, chain.newest().manifest.created};
}

}  // namespace embank
