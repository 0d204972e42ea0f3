#pragma once

#include "node/config/config.h"

namespace embank {

// Runs a node until SIGTERM or SIGINT. Prints "ready on HOST:PORT" once it serves. Call it before
// any thread is started. Throws Error if it cannot listen.
void serve(const NodeConfig& config);

// Like `serve`, but runs a read-only node that serves the newest checkpoint at `path`. It is ready
// once it has loaded one.
void follow(const NodeConfig& config, const std::filesystem::path& path);

}  // namespace embank
