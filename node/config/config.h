#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "core/cluster/address.h"
#include "core/model/access.h"
#include "core/model/settings.h"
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
  std::optional<Address> http;
  TlsFiles tls;  // Its own certificate and key, in place of those under [tls].
};

struct AccessConfig {
  bool insecure = false;
  std::string token_file;
  std::string read_token_file;
  TlsFiles shared_tls;
  bool tls_for_clients = true;

  // What load_config makes of the above, for this node.
  Tokens tokens;
  TlsFiles tls;
  bool has_tls() const { return !tls.cert_file.empty(); }
  bool clients_speak_tls() const { return has_tls() && tls_for_clients; }
};

struct LogSettings {
  enum class Format : std::uint8_t { text, json };
  enum class Level : std::uint8_t { info, warning, error };
  static const inline std::vector<std::string> kFormats{"text", "json"};
  static const inline std::vector<std::string> kLevels{"info", "warning", "error"};

  Format format = Format::text;
  Level level = Level::info;
};

struct NodeConfig {
  Address listen{"127.0.0.1", 7400};
  std::optional<Address> http;
  AccessConfig access;
  std::uint64_t max_connections = 16384;
  std::uint64_t max_bytes_in_flight = 0;  // Its default depends on the machine.
  LogSettings log;
  StoreSettings store;
  std::vector<NodeEntry> nodes;
  bool is_embedded = false;  // The store lives inside a program, which has all of its clients.
  Address lead_peer;         // In a cluster: where the lead listens for the other nodes.
  std::vector<std::string> warnings;  // About settings that have no effect, or are likely mistakes.
};

// What flags or arguments say. They win over the file.
struct ConfigOverrides {
  std::optional<std::string> node;
  std::optional<Address> listen;
  std::optional<Address> http;
  bool insecure = false;
  std::optional<std::filesystem::path> token_file;
  std::optional<std::uint32_t> shards;
  std::optional<std::filesystem::path> data_dir;
  std::optional<std::filesystem::path> restore;
  std::optional<std::string> durability;
  bool accept_loss = false;
  bool listens = true;      // False for a store inside a program.
  bool any_node = false;    // Without `node`, take the first of a cluster.
  bool opens_files = true;  // Whether token and certificate files are read.
};

// Without a path, starts from the defaults. Throws Error, which names the file, line and key.
NodeConfig load_config(const std::optional<std::filesystem::path>& path,
                       const ConfigOverrides& overrides = {});

// The settings in force, as a configuration file that gives the same.
std::string to_toml(const NodeConfig& config);

}  // namespace embank
