// A start that would leave acknowledged changes behind is refused, unless it has the user's
// consent. With that, what it gives up is set aside, and never deleted.
#pragma once

#include "actors/store_state.h"
#include "storage/checkpoint_folder.h"

namespace embank {

// As users spell it.
inline constexpr const char* kAcceptLoss = "--accept-loss";

// Such as "go back to version 4 and give up versions 5 to 9". `lost` is the last that is known of.
std::string describe_going_back(Version reachable, Version lost);

struct Loss {
  std::string cause;
  std::string remedy;  // What would keep everything.
  Version reachable = 0;
  Version lost = 0;  // The last that is known of.

  Error refusal(const Site& site) const;
  // Says so in the log. `aside` is where the bytes went.
  void accept(const Site& site, const std::optional<Path>& aside = {}) const;
};

// For a lead, or a node that is alone: whether its log is the one that goes on from the origin.
// If not, it is cleared away when it has nothing that the origin lacks, or with consent.
void check_log_goes_on(const Site& site, const CheckpointFolder::Origin& origin);

// With consent: moves the newest checkpoints out of the way until one is whole.
void set_damaged_checkpoints_aside(const Site& site, const StoreIdentity& store,
                                   Progress& progress);

}  // namespace embank
