// A store inside this process: the same actors as a node's, with no socket between.
#pragma once

#include "actors/caf/engine.h"
#include "embank/client.h"
#include "node/config/config.h"

namespace embank {

// Starts the actors on what the directories hold, and creates the configuration's tables. An
// embedded store also drops the drafts that its last run left.
std::shared_ptr<Engine> start_engine(const NodeConfig& config, EngineOptions options = {});

// A new client. The engine lives until its last client is closed.
Store local_client(std::shared_ptr<Engine> engine, ClientOptions options = {});

}  // namespace embank
