#pragma once

#include "node/config/config.h"

namespace embank {

// Reads the tokens, checks the certificates, and refuses a port beyond loopback that nothing
// guards. Throws OptionError for what the file says, and Error for a flag.
void settle_access(NodeConfig& config, const ConfigOverrides& overrides);

// Where this node's value of that key of [tls] stands.
std::vector<std::string> tls_key_path(const NodeConfig& config, const std::string& key);

// False if one file is checked for all nodes: each has its own certificate on its own machine.
bool can_open_certificate(const NodeConfig& config, const ConfigOverrides& overrides);

}  // namespace embank
