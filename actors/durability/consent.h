// A start that would leave acknowledged changes behind is refused, unless it has the user's
// consent. With that, what it gives up is set aside, and never deleted.
#pragma once

#include "actors/durability/store_state.h"
#include "storage/checkpoint/checkpoint_folder.h"

namespace embank {

// As users spell it.
inline constexpr const char* kAcceptLoss = "--accept-loss";

// For files that no consent makes fit: with the flag, a store must not take over another's.
inline constexpr const char* kCheckBothFolders =
    "Check that data_dir and [checkpoint] dir are both this store's, and that no other store "
    "writes "
    "to either";

// Such as "go back to version 4 and give up versions 5 to 9". `lost` is the last that is known of.
std::string describe_going_back(Version reachable, Version lost);

struct Loss {
  std::string cause;
  std::string remedy;  // What would keep everything.
  Version reachable = 0;
  Version lost = 0;  // The last that is known of.

  Error refusal(const NodeContext& context) const;
  // Says so in the log. `aside` is where the bytes went.
  void accept(const NodeContext& context, const std::optional<Path>& aside = {}) const;
};

// For a lead, or a node that is alone: whether its log is the one that goes on from the origin.
// If not, it is cleared away when it has nothing that the origin lacks, or with consent.
void check_log_goes_on(const NodeContext& context, const CheckpointFolder::Origin& origin);

// With consent: moves that checkpoint of the site's folder out of the way.
void give_up_checkpoint(const NodeContext& context, const std::string& name, const Error& damage);

}  // namespace embank
