// The steps that load_config takes once the file and the flags have been read.
#pragma once

#include "core/model/errors.h"
#include "core/specs/spec_rules.h"
#include "node/config/config.h"

namespace embank {

// Fills in what the nodes of a cluster leave out, checks that they can work together, and makes the
// cluster's map. Throws OptionError. `folder` holds the configuration file.
void settle_cluster(NodeConfig& config, const std::filesystem::path& folder, bool listen_is_given);

// Reads the tokens, checks the certificates, and refuses a port beyond loopback that nothing
// guards. Throws OptionError for what the file says, and Error for a flag.
void settle_access(NodeConfig& config, const ConfigOverrides& overrides);

// Settings that are allowed, but that few would choose on purpose. An embedded store gets none.
std::vector<OptionError> likely_mistakes(const NodeConfig& config,
                                         const ConfigOverrides& overrides);

// Where this node's TLS setting `key` is written: in its [[node]], or under [tls].
OptionError::Path tls_key_path(const NodeConfig& config, const char* key);

// False when a cluster's file is checked without --node: each certificate is on its node's machine.
bool can_open_certificate(const NodeConfig& config, const ConfigOverrides& overrides);

inline OptionError::Path node_key(std::size_t node, const char* key) {
  return {"node", OptionError::element(node), key};
}

// Runs `work`, and reports its failure as an error in the key at `path`.
template <class Work>
void blaming(OptionError::Path path, Work work) {
  if (const std::optional<Error> failure = failure_of(work)) {
    throw OptionError(std::move(path), concat("is wrong: ", failure->what()));
  }
}

}  // namespace embank
