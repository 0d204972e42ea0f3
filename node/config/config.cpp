#include "node/config/config.h"

#include <ranges>

#include "base/limits.h"
#include "core/specs/spec_json.h"
#include "node/config/load_steps.h"
#include "node/config/toml_file.h"
#include "storage/fs/file_system.h"

namespace embank {
namespace {

using Names = std::vector<std::string>;

constexpr std::uint32_t kMostDefaultShards = 16;  // More would only make each message smaller.
constexpr std::uint64_t kMostStaleness = 1 << 20;
constexpr std::uint64_t kMostTables = 1 << 15;  // Their description must fit a message.

const std::map<std::string, Names> kSectionKeys{
    {"cluster", {"insecure", "token_file", "read_token_file"}},
    {"tls", {"cert_file", "key_file", "ca_file", "clients"}},
    {"log", {"format", "level"}},
    {"node",
     {"name", "listen", "advertise", "shards", "devices", "peer", "http", "data_dir", "memory",
      "cert_file", "key_file"}},
    {"training", {"mode", "grads_to_wait", "max_staleness", "staleness_modulation"}},
    {"limits", {"max_push_bytes", "max_tables", "max_connections", "max_bytes_in_flight"}},
    {"storage", {"durability", "max_log_bytes"}},
    {"checkpoint", {"dir", "every", "every_versions", "keep"}}};

const Names kDurabilities{"checkpoint", "log", "fsync"};

std::string absolute_path(const std::filesystem::path& path) {
  if (path.empty()) throw invalid_argument("a path must not be empty");
  const std::filesystem::path whole = std::filesystem::absolute(path).lexically_normal();
  return whole.has_filename() || !whole.has_relative_path() ? whole : whole.parent_path();
}

Address as_address(const Json& value) {
  const std::string text = as_string(value);
  Address address;
  blaming({}, [&] { address = Address::parse(text); });
  return address;
}

// For a key in the wrong section, names the right section rather than a similar key.
void check_placement(const Json& object, const std::string& section) {
  require_object(object);
  const auto own = kSectionKeys.find(section);
  for (const auto& [home, keys] : kSectionKeys | std::views::reverse) {
    for (const std::string& key : keys) {
      if (!object.contains(key) ||
          (own != kSectionKeys.end() && std::ranges::count(own->second, key) > 0))
        continue;
      throw OptionError({key}, concat("is an unknown key here; it belongs under ",
                                      home == "node" ? "[[node]]" : concat("[", home, "]")));
    }
  }
}

class ConfigReader {
 public:
  ConfigReader(std::filesystem::path folder, NodeConfig& config)
      : folder_(std::move(folder)), config_(config) {}

  void read(const Json& file) {
    check_placement(file, "");
    const Options root(file, {"cluster", "tls", "node", "training", "limits", "log", "storage",
                              "checkpoint", "tables"});
    root.with("cluster", [&](const Json& value) { read_cluster(section(value, "cluster")); });
    root.with("node", [&](const Json& value) { read_nodes(value); });
    root.with("training", [&](const Json& value) { read_training(section(value, "training")); });
    root.with("tls", [&](const Json& value) { read_tls(section(value, "tls")); });
    root.with("limits", [&](const Json& value) { read_limits(section(value, "limits")); });
    root.with("log", [&](const Json& value) { read_log(section(value, "log")); });
    root.with("storage", [&](const Json& value) { read_storage(section(value, "storage")); });
    root.with("checkpoint",
              [&](const Json& value) { read_checkpoint(section(value, "checkpoint")); });
    root.with("tables", [&](const Json& value) { read_tables(value); });
  }

 private:
  static Options section(const Json& value, const std::string& name) {
    check_placement(value, name);
    return {value, kSectionKeys.at(name)};
  }

  void read_path(const Options& options, const std::string& key, std::string& path) const {
    options.with(key, [&](const Json& value) { path = as_path(value); });
  }

  void read_cluster(const Options& options) {
    options.read("insecure", config_.access.insecure);
    read_path(options, "token_file", config_.access.token_file);
    read_path(options, "read_token_file", config_.access.read_token_file);
  }

  void read_certificate(const Options& options, TlsFiles& files) const {
    read_path(options, "cert_file", files.cert_file);
    read_path(options, "key_file", files.key_file);
    if (files.cert_file.empty() == files.key_file.empty()) return;
    throw files.key_file.empty() ? OptionError({"cert_file"}, "needs a key_file")
                                 : OptionError({"key_file"}, "needs a cert_file");
  }

  void read_tls(const Options& options) {
    read_certificate(options, config_.access.shared_tls);
    read_path(options, "ca_file", config_.access.shared_tls.ca_file);
    options.read("clients", config_.access.tls_for_clients);
  }

  void read_limits(const Options& options) {
    constexpr std::uint64_t kMost = 1 << 20;
    options.read("max_push_bytes", config_.store.max_push_bytes, as_bytes);
    options.read_count("max_tables", config_.store.max_tables, 1, kMostTables);
    options.read_count("max_connections", config_.max_connections, 1, kMost);
    options.with("max_bytes_in_flight", [&](const Json& bytes) {
      config_.max_bytes_in_flight = as_bytes(bytes);
      if (config_.max_bytes_in_flight < kMost) throw OptionError({}, "must be at least 1MiB");
    });
  }

  void read_log(const Options& options) {
    options.read("format", LogSettings::kFormats, config_.log.format);
    options.read("level", LogSettings::kLevels, config_.log.level);
  }

  void read_nodes(const Json& nodes) {
    if (!nodes.is_array()) return read_node(section(nodes, "node"), true);
    if (nodes.size() > kMaxNodes) {
      throw OptionError({},
                        concat("is given ", nodes.size(), " times, and the most is ", kMaxNodes));
    }
    for (const Json& node : nodes) {
      const std::string index = OptionError::element(config_.nodes.size());
      within(index, [&] { read_node(section(node, "node"), nodes.size() == 1); });
    }
  }

  void read_node(const Options& options, bool is_alone) {
    NodeEntry& node = config_.nodes.emplace_back(NodeEntry{config_.nodes.size()});
    if (!is_alone && !options.has("name")) throw OptionError({}, "needs a name in a cluster");
    options.read("name", node.name, as_string);
    if (node.name.empty()) throw OptionError({"name"}, "must not be empty");
    options.read("listen", node.listen, as_address);
    options.read("advertise", node.advertise, as_address);
    options.read("peer", node.peer, as_address);
    options.read_count("shards", node.shards, 1, kMaxShards);
    options.with("devices", [&](const Json& devices) {
      if (!devices.is_array() || devices.empty())
        throw OptionError({}, "must be a list like [\"cpu\"]");
      for (const Json& device : devices) {
        check_device(node.devices.emplace_back(lowercase(as_string(device))));
      }
    });
    read_path(options, "data_dir", node.data_dir);
    options.read("http", node.http, as_address);
    options.read("memory", node.memory, as_bytes);
    read_certificate(options, node.tls);
  }

  std::string as_path(const Json& value) const {
    const std::string text = as_string(value);
    if (text.empty() || text.find('\0') != std::string::npos)
      throw OptionError({}, "must be a path");
    if (text[0] == '~')
      throw OptionError({}, "starts with ~, which only a shell expands: write it out");
    blaming({}, [&] { check_not_url("it", text); });
    return absolute_path(folder_ / text);
  }

  void read_storage(const Options& options) {
    StorageSettings& storage = config_.store.storage;
    options.read("durability", kDurabilities, storage.durability);
    options.read("max_log_bytes", storage.max_log_bytes, as_bytes);
  }

  void read_checkpoint(const Options& options) {
    constexpr std::uint64_t kMost = std::uint64_t{1} << 62;
    StorageSettings& storage = config_.store.storage;
    read_path(options, "dir", storage.checkpoint_dir);
    options.read("every", storage.every, as_interval);
    options.read_count("every_versions", storage.every_versions, 1, kMost);
    options.read_count("keep", storage.keep, 1, kMost);
  }

  void read_training(const Options& options) {
    TrainingSettings& training = config_.store.training;
    options.read("mode", {"async", "sync"}, training.mode);
    const bool sync = training.mode == TrainingMode::sync;
    if (sync) training.max_staleness = 0;
    options.read_count("grads_to_wait", training.grads_to_wait, 1, kMostRanks);
    if (training.grads_to_wait > 1 && !sync)
      throw OptionError({"grads_to_wait"}, "above 1 needs mode = \"sync\"");
    options.read_count("max_staleness", training.max_staleness, 0, kMostStaleness);
    options.read("staleness_modulation", training.staleness_modulation);
    if (training.staleness_modulation && sync)
      throw OptionError({"staleness_modulation"}, "needs mode = \"async\"");
  }

  void read_tables(const Json& tables) {
    require_object(tables);
    for (const auto& table : tables.items()) {
      within(table.key(), [&] {
        blaming({}, [&] { check_name("table", table.key()); });
        config_.store.tables.push_back(spec_from_json(table.key(), table.value()));
        config_.store.stated_options[table.key()] = to_text(table.value());
      });
    }
  }

  std::filesystem::path folder_;  // Where relative paths start.
  NodeConfig& config_;
};

void apply(const ConfigOverrides& overrides, StorageSettings& storage) {
  check_not_url("the data directory", overrides.data_dir.value_or(""));
  check_not_url("the checkpoint to restore", overrides.restore.value_or(""));
  if (overrides.data_dir) storage.data_dir = absolute_path(*overrides.data_dir);
  if (overrides.restore) storage.restore = absolute_path(*overrides.restore);
  storage.accept_loss = overrides.accept_loss;
  if (overrides.durability) {
    storage.durability = static_cast<Durability>(as_choice(*overrides.durability, kDurabilities));
  }
}

void take_own_node(const ConfigOverrides& overrides, NodeConfig& config) {
  if (config.nodes.empty()) return;
  Names names;
  for (const NodeEntry& node : config.nodes) names.push_back(quote(node.name));
  if (config.nodes.size() > 1 && !overrides.listens) {
    throw OptionError({"node", OptionError::element(1)},
                      "makes this a cluster: run its nodes with embank serve, and connect");
  }
  if (config.nodes.size() > 1 && !overrides.node && !overrides.any_node) {
    throw invalid_argument("the configuration has nodes ", join(names), ": choose one with --node");
  }
  const auto own = std::ranges::find(config.nodes, overrides.node.value_or(config.nodes[0].name),
                                     &NodeEntry::name);
  if (own == config.nodes.end()) {
    throw invalid_argument("the configuration has no node ", quote(*overrides.node), ", only ",
                           join(names));
  }
  config.listen = own->listen;
  config.http = own->http;
  config.store.node = static_cast<NodeNumber>(own->index);
  config.store.node_name = own->name;
  config.store.shards = own->shards.value_or(config.store.shards);
  config.store.shards_given = own->shards.has_value();
  config.store.devices = own->devices;
  config.store.memory = own->memory.value_or(config.store.memory);
  config.store.storage.data_dir = own->data_dir;
}

void apply(const ConfigOverrides& overrides, NodeConfig& config) {
  config.store.memory = default_memory_limit(usable_memory());
  take_own_node(overrides, config);
  StorageSettings& storage = config.store.storage;
  apply(overrides, storage);
  if (config.nodes.size() <= 1 && !storage.data_dir.empty() && !storage.has_checkpoints()) {
    storage.checkpoint_dir = std::filesystem::path(storage.data_dir) / "checkpoints";
  }
  const bool wants_log = storage.durability != Durability::checkpoint;
  if (overrides.durability && (wants_log ? !storage.logs_changes() : !storage.has_checkpoints())) {
    throw invalid_argument("durability ", quote(*overrides.durability),
                           " needs a directory: without one, the store lives in memory only");
  }
  config.store.node_name = overrides.node.value_or(config.store.node_name);
  config.listen = overrides.listen.value_or(config.listen);
  if (overrides.http) config.http = overrides.http;
  config.access.insecure = config.access.insecure || overrides.insecure;
  if (overrides.token_file) config.access.token_file = absolute_path(*overrides.token_file);
  if (config.max_bytes_in_flight == 0) config.max_bytes_in_flight = default_bytes_in_flight();
  config.store.max_prepared_bytes = config.max_bytes_in_flight;
  config.store.shards = overrides.shards.value_or(config.store.shards);
  config.store.shards_given = config.store.shards_given || overrides.shards;
  // A store inside a program leaves the GPUs to that program, unless it is told otherwise.
  config.is_embedded = !overrides.listens;
  if (overrides.listens && config.store.devices.empty()) config.store.devices = {"auto"};
  if (config.store.shards < 1 || config.store.shards > kMaxShards) {
    throw invalid_argument("shards must be from 1 to ", kMaxShards, ", not ", config.store.shards);
  }
}

}  // namespace

NodeConfig load_config(const std::optional<std::filesystem::path>& path,
                       const ConfigOverrides& overrides) {
  NodeConfig config;
  config.store.shards = std::min(usable_cores(), kMostDefaultShards);
  if (!path) {
    apply(overrides, config);
    settle_access(config, overrides);
    for (const OptionError& mistake : likely_mistakes(config, overrides))
      config.warnings.emplace_back(mistake.what());
    return config;
  }
  const TomlFile file(*path);
  try {
    ConfigReader(path->parent_path(), config).read(file.root());
    apply(overrides, config);
    if (config.nodes.size() > 1)
      settle_cluster(config, path->parent_path(), overrides.listen.has_value());
    settle_access(config, overrides);
    for (const OptionError& mistake : likely_mistakes(config, overrides))
      config.warnings.push_back(file.describe(mistake));
    const StorageSettings& storage = config.store.storage;
    if (file.root().contains("storage") && storage.data_dir.empty() &&
        storage.durability != Durability::checkpoint) {
      config.warnings.push_back(file.describe({{"storage"}, "has no effect without a data_dir"}));
    }
    if (file.root().contains("checkpoint") && !storage.has_checkpoints()) {
      config.warnings.push_back(
          file.describe({{"checkpoint"}, "has no effect without a dir or a data_dir"}));
    }
  } catch (const OptionError& error) {
    throw invalid_argument(file.describe(error));
  }
  return config;
}

}  // namespace embank
