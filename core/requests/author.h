#pragma once

#include "core/model/history.h"
#include "embank/jobs.h"

namespace embank {

// Who makes a call. A client may leave all of it out, as those of the first release do.
struct Author {
  std::uint64_t client = 0;  // Random. Unlike a ClientId, it lasts through restarts and restores.
  JobIdentity identity;
  Stamp changed;  // Its latest change, which a lead that was restarted has no other record of.
};

}  // namespace embank
