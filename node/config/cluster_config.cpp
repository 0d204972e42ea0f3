#include <map>

#include "node/config/load_steps.h"

namespace embank {
namespace {

bool is_wildcard(const Address& address) {
  return address.host == "0.0.0.0" || address.host == "::" || address.host == "*";
}

template <class... Pieces>
OptionError node_error(const char* key, const NodeEntry& node, const Pieces&... problem) {
  return {node_key(node.index, key), concat("of node ", quote(node.name), " ", problem...)};
}

Address public_address(const NodeEntry& node) {
  if (node.advertise) return *node.advertise;
  if (!is_wildcard(node.listen)) return node.listen;
  if (node.peer && !is_wildcard(*node.peer)) return {node.peer->host, node.listen.port};
  throw node_error("listen", node, "is ", node.listen.to_string(),
                   ", which clients cannot connect to: also set advertise");
}

void check_distinct(const std::vector<NodeEntry>& nodes, const NodeEntry& lead) {
  std::map<std::string, const NodeEntry*> names;
  std::map<std::string, const NodeEntry*> addresses;
  const auto claim = [&](const char* key, const NodeEntry& node, const Address& address) {
    if (address.port == 0) throw node_error(key, node, "needs a fixed port in a cluster");
    const auto [first, is_new] = addresses.emplace(address.to_string(), &node);
    if (is_new) return;
    throw node_error(key, node, "is ", address.to_string(), ", which node ",
                     quote(first->second->name), " uses already");
  };
  for (const NodeEntry& node : nodes) {
    if (!names.emplace(node.name, &node).second) throw node_error("name", node, "is given twice");
    claim(node.advertise ? "advertise" : "listen", node, public_address(node));
  }
  claim("peer", lead, lead.peer.value());
}

}  // namespace

void settle_cluster(NodeConfig& config, const std::filesystem::path& folder, bool listen_is_given) {
  std::vector<NodeAddress> addresses;
  addresses.reserve(config.nodes.size());
  for (const NodeEntry& node : config.nodes) {
    addresses.push_back({node.name, public_address(node).to_string()});
  }
  config.store.cluster = ClusterMap(std::move(addresses));
  NodeEntry& lead = config.nodes[config.store.cluster.lead()];
  if (!lead.peer) {
    lead.peer = {public_address(lead).host, static_cast<std::uint16_t>(lead.listen.port + 1)};
  }
  check_distinct(config.nodes, lead);
  config.lead_peer = *lead.peer;
  if (!config.store.leads() && is_wildcard(config.lead_peer))
    config.lead_peer.host = public_address(lead).host;

  StorageSettings& storage = config.store.storage;
  for (const NodeEntry& node : config.nodes) {
    if (node.data_dir.empty() != lead.data_dir.empty()) {
      throw node_error("data_dir", node.data_dir.empty() ? node : lead,
                       "is missing: either all nodes have one, or none");
    }
  }
  if (!storage.data_dir.empty() && !storage.has_checkpoints()) {
    storage.checkpoint_dir = std::filesystem::absolute(folder / "checkpoints").lexically_normal();
  }
  if (!storage.restore.empty() && !storage.has_checkpoints()) {
    throw OptionError({"checkpoint", "dir"}, "is needed for a cluster to start from a checkpoint");
  }
  if (!storage.restore.empty() && !config.store.leads()) {
    config.warnings.push_back(concat("--restore counts only on the lead, node ", quote(lead.name)));
  }
  if (listen_is_given) {
    config.warnings.push_back(concat("despite --listen, clients are sent to ",
                                     config.store.cluster.nodes()[config.store.node].address));
  }
}

}  // namespace embank
