#include "node/config.h"

#include "core/cpu.h"
#include "core/errors.h"
#include "core/memory_limit.h"
#include "core/spec_json.h"
#include "node/cluster_config.h"
#include "node/toml_file.h"

namespace embank {
namespace {

using Names = std::vector<std::string>;

constexpr std::uint32_t kMostDefaultShards = 16;  // More would only make each message smaller.
constexpr std::uint64_t kMostRanks = 1 << 20;
constexpr std::uint64_t kMostStaleness = 1 << 20;

const std::map<std::string, Names> kSectionKeys{
    {"cluster", {"insecure", "token_file"}},
    {"node",
     {"name", "listen", "advertise", "shards", "devices", "peer", "http", "data_dir", "memory"}},
    {"training", {"mode", "grads_to_wait", "max_staleness", "staleness_modulation"}},
    {"limits", {"max_push_bytes"}},
    {"storage", {"durability", "max_log_bytes"}},
    {"checkpoint", {"dir", "every", "every_versions", "keep"}}};

const Names kDurabilities{"checkpoint", "log", "fsync"};

std::string absolute_path(const std::filesystem::path& path) {
  if (path.empty()) throw invalid_argument("a directory's path must not be empty");
  const std::filesystem::path whole = std::filesystem::absolute(path).lexically_normal();
  return whole.has_filename() || !whole.has_relative_path() ? whole : whole.parent_path();
}

Address as_address(const Json& value) {
  const std::string text = as_string(value);
  try {
    return Address::parse(text);
  } catch (const Error& error) {
    throw OptionError({}, concat("is wrong: ", error.what()));
  }
}

// A key in the wrong section gets a better hint than the nearest name there.
void check_placement(const Json& object, const std::string& section) {
  require_object(object);
  for (const auto& [home, keys] : kSectionKeys) {
    for (const std::string& key : keys) {
      if (home == section || !object.contains(key)) continue;
      throw OptionError({key}, concat("is an unknown key here; it belongs under ",
                                      home == "node" ? "[[node]]" : concat("[", home, "]")));
    }
  }
}

class ConfigReader {
 public:
  ConfigReader(const TomlFile& file, std::filesystem::path folder, NodeConfig& config)
      : file_(file), folder_(std::move(folder)), config_(config) {}

  void read() {
    check_placement(file_.root(), "");
    const Options root(
        file_.root(), {"cluster", "node", "training", "limits", "storage", "checkpoint", "tables"});
    root.with("cluster", [&](const Json& value) { read_cluster(section(value, "cluster")); });
    root.with("node", [&](const Json& value) { read_nodes(value); });
    root.with("training", [&](const Json& value) { read_training(section(value, "training")); });
    root.with("limits", [&](const Json& value) {
      section(value, "limits").with("max_push_bytes", [&](const Json& bytes) {
        config_.store.max_push_bytes = as_bytes(bytes);
      });
    });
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

  // For reserved keys that it would be dangerous to ignore.
  static void refuse(const Options& options, const std::string& key, const char* because) {
    options.with(key, [&](const Json&) {
      throw OptionError({}, concat("is not available in this release, which ", because));
    });
  }

  void warn(OptionError::Path path, const std::string& problem) {
    config_.warnings.push_back(file_.describe({std::move(path), problem}));
  }

  void read_cluster(const Options& options) {
    options.read("insecure", config_.insecure);
    refuse(options, "token_file", "has no authentication");
  }

  void read_nodes(const Json& nodes) {
    if (!nodes.is_array()) return read_node(section(nodes, "node"), {"node"}, true);
    if (nodes.size() > kMaxNodes) {
      throw OptionError({},
                        concat("is given ", nodes.size(), " times, and the most is ", kMaxNodes));
    }
    for (const Json& node : nodes) {
      const std::string index = OptionError::element(config_.nodes.size());
      within(index, [&] { read_node(section(node, "node"), {"node", index}, nodes.size() == 1); });
    }
  }

  void read_node(const Options& options, const OptionError::Path& path, bool is_alone) {
    NodeEntry& node = config_.nodes.emplace_back(NodeEntry{config_.nodes.size()});
    const auto no_effect = [&](const std::string& key, const std::string& because) {
      OptionError::Path whole = path;
      whole.push_back(key);
      if (options.has(key)) warn(whole, "has no effect: " + because);
    };
    if (!is_alone && !options.has("name")) throw OptionError({}, "needs a name in a cluster");
    options.with("name", [&](const Json& name) {
      node.name = as_string(name);
      if (node.name.empty()) throw OptionError({}, "must not be empty");
    });
    options.with("listen", [&](const Json& value) { node.listen = as_address(value); });
    options.with("advertise", [&](const Json& value) { node.advertise = as_address(value); });
    options.with("peer", [&](const Json& value) { node.peer = as_address(value); });
    options.with("shards", [&](const Json& shards) {
      node.shards = static_cast<std::uint32_t>(as_count(shards, 1, kMaxShards));
    });
    options.with("devices", [&](const Json& devices) {
      if (!devices.is_array() || devices.empty())
        throw OptionError({}, "must be a list like [\"cpu\"]");
      for (const Json& device : devices) {
        check_device(node.devices.emplace_back(lowercase(as_string(device))));
      }
    });
    options.with("data_dir", [&](const Json& value) { node.data_dir = as_path(value); });
    options.with("http", as_address);
    options.with("memory", [&](const Json& bytes) { node.memory = as_bytes(bytes); });
    no_effect("http", "this release serves no HTTP");
  }

  std::string as_path(const Json& value) const {
    const std::string text = as_string(value);
    if (text.empty() || text.find('\0') != std::string::npos)
      throw OptionError({}, "must be a path");
    if (text[0] == '~')
      throw OptionError({}, "starts with ~, which only a shell expands: write it out");
    return absolute_path(folder_ / text);
  }

  void read_storage(const Options& options) {
    StorageSettings& storage = config_.store.storage;
    options.read("durability", kDurabilities, storage.durability);
    options.with("max_log_bytes",
                 [&](const Json& bytes) { storage.max_log_bytes = as_bytes(bytes); });
  }

  void read_checkpoint(const Options& options) {
    constexpr std::uint64_t kMost = std::uint64_t{1} << 62;
    StorageSettings& storage = config_.store.storage;
    options.with("dir", [&](const Json& path) { storage.checkpoint_dir = as_path(path); });
    options.with("every", [&](const Json& time) { storage.every = as_interval(time); });
    options.with("every_versions",
                 [&](const Json& count) { storage.every_versions = as_count(count, 1, kMost); });
    options.with("keep", [&](const Json& count) { storage.keep = as_count(count, 1, kMost); });
  }

  void read_training(const Options& options) {
    TrainingSettings& training = config_.store.training;
    options.read("mode", {"async", "sync"}, training.mode);
    const bool sync = training.mode == TrainingMode::sync;
    if (sync) training.max_staleness = 0;
    options.with("grads_to_wait", [&](const Json& count) {
      training.grads_to_wait = static_cast<std::uint32_t>(as_count(count, 1, kMostRanks));
      if (training.grads_to_wait > 1 && !sync)
        throw OptionError({}, "above 1 needs mode = \"sync\"");
    });
    options.with("max_staleness", [&](const Json& steps) {
      training.max_staleness = as_count(steps, 0, kMostStaleness);
    });
    options.with("staleness_modulation", [&](const Json& value) {
      training.staleness_modulation = as_bool(value);
      if (training.staleness_modulation && sync) throw OptionError({}, "needs mode = \"async\"");
    });
  }

  void read_tables(const Json& tables) {
    require_object(tables);
    for (const auto& table : tables.items()) {
      within(table.key(), [&] {
        if (const auto bad = failure_of([&] { check_name("table", table.key()); })) {
          throw OptionError({}, concat("is wrong: ", bad->what()));
        }
        config_.store.tables.push_back(spec_from_json(table.key(), table.value()));
      });
    }
  }

  const TomlFile& file_;
  std::filesystem::path folder_;  // Where relative paths start.
  NodeConfig& config_;
};

void apply(const ConfigOverrides& overrides, StorageSettings& storage) {
  if (overrides.data_dir) storage.data_dir = absolute_path(*overrides.data_dir);
  if (overrides.restore) storage.restore = absolute_path(*overrides.restore);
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
  config.store.node_name = overrides.node.value_or(config.store.node_name);
  config.listen = overrides.listen.value_or(config.listen);
  config.insecure = config.insecure || overrides.insecure;
  config.store.shards = overrides.shards.value_or(config.store.shards);
  config.store.shards_given = config.store.shards_given || overrides.shards;
  // A store inside a program leaves the GPUs to that program, unless it is told otherwise.
  if (overrides.listens && config.store.devices.empty()) config.store.devices = {"auto"};
  if (config.store.shards < 1 || config.store.shards > kMaxShards) {
    throw invalid_argument("shards must be from 1 to ", kMaxShards, ", not ", config.store.shards);
  }
  if (overrides.listens && !config.listen.is_loopback() && !config.insecure) {
    const std::string problem =
        concat("is ", config.listen.to_string(), ", beyond loopback, where anyone who reaches it ",
               "can read and change every table. To allow that, set insecure = true under ",
               "[cluster], or pass --insecure");
    if (overrides.listen) throw invalid_argument("--listen ", problem);
    throw OptionError({"node", OptionError::element(config.store.node), "listen"}, problem);
  }
}

// JSON's numbers and lists are also TOML's.
std::string toml_value(const Json& value) {
  if (value.is_number_unsigned()) {
    // TOML's integers are signed. A seed is read back by its bit pattern.
    return std::to_string(value.get<std::int64_t>());
  }
  if (value.is_string()) return toml_string(value.get<std::string>());
  if (!value.is_object()) return to_text(value);
  Names entries;
  for (const auto& item : value.items()) {
    entries.push_back(concat(item.key(), " = ", toml_value(item.value())));
  }
  return entries.empty() ? "{}" : concat("{ ", join(entries), " }");
}

std::string toml_section(const std::string& header, const Json& keys) {
  std::string text = header + "\n";
  for (const auto& item : keys.items()) {
    text += item.value().is_null() ? concat("# ", item.key(), " is not set\n")
                                   : concat(item.key(), " = ", toml_value(item.value()), "\n");
  }
  return text;
}

}  // namespace

NodeConfig load_config(const std::optional<std::filesystem::path>& path,
                       const ConfigOverrides& overrides) {
  NodeConfig config;
  config.store.shards = std::min(usable_cores(), kMostDefaultShards);
  if (!path) {
    apply(overrides, config);
    return config;
  }
  const TomlFile file(*path);
  try {
    ConfigReader(file, path->parent_path(), config).read();
    apply(overrides, config);
    if (config.nodes.size() > 1)
      settle_cluster(config, path->parent_path(), overrides.listen.has_value());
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

std::string to_toml(const NodeConfig& config) {
  // On GPUs the default is one for each, and their number is known only once the node starts.
  const bool fixed = config.store.shards_given || config.store.devices == Names{"cpu"};
  const auto shards = fixed ? std::optional(config.store.shards) : std::nullopt;
  const StorageSettings& storage = config.store.storage;
  const auto unless_empty = [](const std::string& path) {
    return path.empty() ? Json() : Json(path);
  };
  Names sections{toml_section("[cluster]", {{"insecure", config.insecure}})};
  const bool is_alone = config.store.seat().is_alone();
  if (is_alone) {
    sections.push_back(toml_section("[[node]]", {{"name", config.store.node_name},
                                                 {"listen", config.listen.to_string()},
                                                 {"shards", shards ? Json(*shards) : Json()},
                                                 {"devices", config.store.devices},
                                                 {"memory", config.store.memory},
                                                 {"data_dir", unless_empty(storage.data_dir)}}));
  }
  for (std::size_t i = 0; i < config.store.nodes.size(); ++i) {
    const NodeEntry& node = config.nodes[i];
    sections.push_back(
        toml_section("[[node]]", {{"name", node.name},
                                  {"listen", node.listen.to_string()},
                                  {"advertise", config.store.nodes[i].address},
                                  {"peer", node.peer ? Json(node.peer->to_string()) : Json()},
                                  {"shards", node.shards ? Json(*node.shards) : Json()},
                                  {"devices", node.devices.empty() ? Names{"auto"} : node.devices},
                                  {"memory", node.memory ? Json(*node.memory) : Json()},
                                  {"data_dir", unless_empty(node.data_dir)}}));
  }
  sections.push_back(toml_section("[training]", as_json(config.store.training)));
  sections.push_back(toml_section("[limits]", {{"max_push_bytes", config.store.max_push_bytes}}));
  if (!storage.data_dir.empty()) {
    sections.push_back(
        toml_section("[storage]", {{"durability", durability_name(storage.durability)},
                                   {"max_log_bytes", storage.max_log_bytes}}));
  }
  if (storage.has_checkpoints()) {
    sections.push_back(toml_section(
        "[checkpoint]",
        {{"dir", storage.checkpoint_dir},
         {"every", storage.every ? concat(storage.every->count(), "ms") : "never"},
         {"every_versions", storage.every_versions ? Json(*storage.every_versions) : Json()},
         {"keep", storage.keep}}));
  }
  for (TableSpec spec : config.store.tables) {
    if (!spec.shards && is_alone) spec.shards = shards;
    sections.push_back(toml_section(concat("[tables.", toml_value(spec.name), "]"), as_json(spec)));
  }
  return join(sections, "\n");
}

}  // namespace embank
