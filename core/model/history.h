#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "embank/error.h"

namespace embank {

// A point in a store's history.
struct Stamp {
  std::uint64_t epoch = 0;
  Version version = 0;
};

// The part of a store's history from one start or restore to the next.
struct Epoch {
  std::uint64_t id = 0;  // Never 0, which means "none yet".
  Version start = 0;     // The last version that it shares with the one before.
  bool restored = false;
  bool seeded = false;  // An empty store was started from another's checkpoint.
};

// The epochs that lead to a store's present, oldest first.
struct History {
  static constexpr std::size_t kMaxEpochs = 4096;

  std::vector<Epoch> epochs;

  std::uint64_t current() const { return epochs.empty() ? 0 : epochs.back().id; }

  void open(Epoch epoch) {
    if (epochs.size() == kMaxEpochs) epochs.erase(epochs.begin());
    epochs.push_back(epoch);
  }

  // Whether that point is on this history. The current epoch counts as having no end.
  bool contains(Stamp stamp) const {
    const auto own = find(stamp.epoch);
    return own != epochs.rend() && (own == epochs.rbegin() || stamp.version <= (own - 1)->start);
  }

  // The id of the epoch that the latest restore opened, or 0.
  std::uint64_t last_restore() const {
    const auto found = std::find_if(epochs.rbegin(), epochs.rend(), std::mem_fn(&Epoch::restored));
    return found != epochs.rend() ? found->id : 0;
  }

  // The version of the checkpoint that the store was last seeded with, or 0.
  Version seeded_at() const {
    const auto found = std::find_if(epochs.rbegin(), epochs.rend(), std::mem_fn(&Epoch::seeded));
    return found != epochs.rend() ? found->start : 0;
  }

  // The version that the store went back to, for a stamp that this history does not contain.
  Version went_back_to(Stamp stamp) const {
    if (const auto own = find(stamp.epoch); own != epochs.rend()) return (own - 1)->start;
    const auto restore =
        std::find_if(epochs.rbegin(), epochs.rend(), std::mem_fn(&Epoch::restored));
    return restore != epochs.rend() ? restore->start : epochs.back().start;
  }

 private:
  std::vector<Epoch>::const_reverse_iterator find(std::uint64_t id) const {
    return std::find_if(epochs.rbegin(), epochs.rend(),
                        [&](const Epoch& epoch) { return epoch.id == id; });
  }
};

}  // namespace embank
