// A start that would lose acknowledged changes is refused, unless the user consents with
// --accept-loss. Even then, the files that are given up are set aside, and never deleted.
#pragma once

#include "actors/recovery/store_state.h"
#include "storage/checkpoint/checkpoint_folder.h"

namespace embank {

inline constexpr const char* kAcceptLoss = "--accept-loss";

// The advice for files that may be another store's, which no consent lets this one take over.
inline constexpr const char* kCheckBothFolders =
    "Check that data_dir and [checkpoint] dir are both this store's, and that no other store "
    "writes to either";

// Such as "go back to version 4 and give up versions 5 to 9". `lost` is the newest known.
std::string describe_going_back(Version reachable, Version lost);

// Changes that a start cannot recover.
struct Loss {
  std::string cause;
  std::string remedy;  // What the user can do to lose nothing.
  Version reachable = 0;
  Version lost = 0;  // The newest version that is known to have existed.

  Error refusal(const NodeContext& context) const;
  // Warns that the loss was accepted. `aside` is where the files were moved.
  void accept(const NodeContext& context, const std::optional<Path>& aside = {}) const;
};

// Checks that the lead's log continues `origin`, the checkpoint that recovery begins at. Any other
// log is cleared if the origin has all its changes, or with consent. Otherwise this throws.
void check_log_goes_on(const NodeContext& context, const CheckpointFolder::Origin& origin);

// Sets a damaged checkpoint aside, and warns of it. The caller must have the user's consent.
void give_up_checkpoint(const NodeContext& context, const std::string& name, const Error& damage);

}  // namespace embank
