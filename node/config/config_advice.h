#pragma once

#include "core/model/spec_rules.h"
#include "node/config/config.h"

namespace embank {

// Settings that are allowed, but that few would choose on purpose. None for a store in a program.
std::vector<OptionError> likely_mistakes(const NodeConfig& config,
                                         const ConfigOverrides& overrides);

}  // namespace embank
