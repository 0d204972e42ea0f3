#include "core/specs/spec_json.h"
#include "node/config/config.h"
#include "node/config/toml_file.h"

namespace embank {
namespace {

// JSON's numbers and lists are also TOML's.
std::string toml_value(const Json& value) {
  if (value.is_number_unsigned()) {
    // TOML's integers are signed. A seed is read back by its bit pattern.
    return std::to_string(value.get<std::int64_t>());
  }
  if (value.is_string()) return toml_string(value.get<std::string>());
  if (!value.is_object()) return to_text(value);
  std::vector<std::string> entries;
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

std::string to_toml(const NodeConfig& config) {
  // On GPUs the default is one for each, and their number is known only once the node starts.
  const bool fixed =
      config.store.shards_given || config.store.devices == std::vector<std::string>{"cpu"};
  const auto shards = fixed ? std::optional(config.store.shards) : std::nullopt;
  const StorageSettings& storage = config.store.storage;
  const auto unless_empty = [](const std::string& path) {
    return path.empty() ? Json() : Json(path);
  };
  const auto if_set = [](const std::optional<Address>& address) {
    return address ? Json(address->to_string()) : Json();
  };
  const AccessConfig& access = config.access;
  std::vector<std::string> sections{
      toml_section("[cluster]", {{"insecure", access.insecure},
                                 {"token_file", unless_empty(access.token_file)},
                                 {"read_token_file", unless_empty(access.read_token_file)}})};
  const bool is_alone = config.store.cluster.is_single();
  const TlsFiles& tls = is_alone ? access.tls : access.shared_tls;
  if (access.has_tls()) {
    sections.push_back(toml_section("[tls]", {{"cert_file", unless_empty(tls.cert_file)},
                                              {"key_file", unless_empty(tls.key_file)},
                                              {"ca_file", unless_empty(tls.ca_file)},
                                              {"clients", access.tls_for_clients}}));
  }
  if (is_alone) {
    sections.push_back(toml_section("[[node]]", {{"name", config.store.node_name},
                                                 {"listen", config.listen.to_string()},
                                                 {"http", if_set(config.http)},
                                                 {"shards", or_null(shards)},
                                                 {"devices", config.store.devices},
                                                 {"memory", config.store.memory},
                                                 {"data_dir", unless_empty(storage.data_dir)}}));
  }
  for (std::size_t i = 0; i < config.store.cluster.nodes().size(); ++i) {
    const NodeEntry& node = config.nodes[i];
    sections.push_back(toml_section(
        "[[node]]",
        {{"name", node.name},
         {"listen", node.listen.to_string()},
         {"advertise", config.store.cluster.nodes()[i].address},
         {"peer", if_set(node.peer)},
         {"http", if_set(node.http)},
         {"shards", or_null(node.shards)},
         {"devices", node.devices.empty() ? std::vector<std::string>{"auto"} : node.devices},
         {"memory", or_null(node.memory)},
         {"data_dir", unless_empty(node.data_dir)},
         {"cert_file", unless_empty(node.tls.cert_file)},
         {"key_file", unless_empty(node.tls.key_file)}}));
  }
  sections.push_back(toml_section("[training]", as_configured(config.store.training)));
  sections.push_back(
      toml_section("[limits]", {{"max_push_bytes", config.store.max_push_bytes},
                                {"max_tables", config.store.max_tables},
                                {"max_connections", config.max_connections},
                                {"max_bytes_in_flight", config.max_bytes_in_flight}}));
  sections.push_back(toml_section(
      "[log]", {{"format", LogSettings::kFormats.at(static_cast<std::size_t>(config.log.format))},
                {"level", LogSettings::kLevels.at(static_cast<std::size_t>(config.log.level))}}));
  if (!storage.data_dir.empty()) {
    sections.push_back(
        toml_section("[storage]", {{"durability", durability_name(storage.durability)},
                                   {"max_log_bytes", or_null(storage.max_log_bytes)}}));
  }
  if (storage.has_checkpoints()) {
    sections.push_back(toml_section(
        "[checkpoint]", {{"dir", storage.checkpoint_dir},
                         {"every", storage.every ? concat(storage.every->count(), "ms") : "never"},
                         {"every_versions", or_null(storage.every_versions)},
                         {"keep", storage.keep}}));
  }
  for (TableSpec spec : config.store.tables) {
    if (!spec.shards && is_alone) spec.shards = shards;
    sections.push_back(toml_section(concat("[tables.", toml_value(spec.name), "]"), as_json(spec)));
  }
  return join(sections, "\n");
}

}  // namespace embank
