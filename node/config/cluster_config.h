#pragma once

#include "node/config/config.h"

namespace embank {

// Fills in what the nodes of a cluster leave out, checks that they can work together, and gives the
// settings their layout. Throws OptionError. `folder` holds the file.
void settle_cluster(NodeConfig& config, const std::filesystem::path& folder, bool listen_is_given);

}  // namespace embank
