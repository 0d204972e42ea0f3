#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "core/address.h"
#include "core/settings.h"
#include "embank/spec.h"

namespace embank {

// One [[node]] of the file.
struct NodeEntry {
  std::size_t index = 0;
  std::string name = "embank";
  Address listen{"127.0.0.1", 7400};
  std::optional<Address> advertise;
  std::optional<Address> peer;
  std::optional<std::uint32_t> shards;
  std::vector<std::string> devices;
  std::string data_dir;
  std::optional<std::uint64_t> memory;
};

struct NodeConfig {
  Address listen{"127.0.0.1", 7400};
  bool insecure = false;
  StoreSettings store;
  std::vector<NodeEntry> nodes;
  Address lead_peer;                  // In a cluster: where the lead listens for the other nodes.
  std::vector<std::string> warnings;  // Keys that were accepted but have no effect.
};

// What flags or arguments say. They win over the file.
struct ConfigOverrides {
  std::optional<std::string> node;
  std::optional<Address> listen;
  bool insecure = false;
  std::optional<std::uint32_t> shards;
  std::optional<std::filesystem::path> data_dir;
  std::optional<std::filesystem::path> restore;
  std::optional<std::string> durability;
  bool listens = true;    // False for a store inside a program.
  bool any_node = false;  // Without `node`, take the first of a cluster.
};

// The defaults if there is no file. Throws Error, which names the file, the line and the key.
NodeConfig load_config(const std::optional<std::filesystem::path>& path,
                       const ConfigOverrides& overrides = {});

// The settings in force, as a configuration file that gives the same.
std::string to_toml(const NodeConfig& config);

}  // namespace embank
