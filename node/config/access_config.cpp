#include "net/tls.h"
#include "node/config/load_steps.h"

namespace embank {
namespace {

bool has_own_certificate(const NodeConfig& config) {
  return !config.nodes.empty() && !config.nodes[config.store.node].tls.cert_file.empty();
}

void choose_certificate(NodeConfig& config) {
  AccessConfig& access = config.access;
  access.tls =
      has_own_certificate(config) ? config.nodes[config.store.node].tls : access.shared_tls;
  access.tls.ca_file = access.shared_tls.ca_file;
  const auto has_none = [&](const NodeEntry& node) {
    return node.tls.cert_file.empty() && access.shared_tls.cert_file.empty();
  };
  const auto without = std::ranges::find_if(config.nodes, has_none);
  if (without != config.nodes.end() && !std::ranges::all_of(config.nodes, has_none)) {
    throw OptionError(node_key(without->index, "cert_file"),
                      concat("of node ", quote(without->name),
                             " is missing: either all nodes have one, or none"));
  }
  if (!access.has_tls() && !access.tls.ca_file.empty()) {
    throw OptionError({"tls", "ca_file"},
                      "needs a cert_file and a key_file, under [tls] or in each [[node]]");
  }
  if (access.has_tls() && config.nodes.size() > 1 && access.tls.ca_file.empty()) {
    throw OptionError({"tls", "ca_file"},
                      "is needed in a cluster, whose nodes check each other's certificates");
  }
}

void check_exposure(const NodeConfig& config, const ConfigOverrides& overrides) {
  const AccessConfig& access = config.access;
  if (access.insecure) return;
  const auto check = [&](const char* key, const std::optional<Address>& address, bool is_flag,
                         std::size_t node) {
    if (!address || address->is_loopback() || !access.token_file.empty()) return;
    const std::string problem =
        concat("is ", address->to_string(),
               ", beyond loopback, and so needs a token: set token_file under [cluster], or pass "
               "--token-file. ",
               "To let in anyone who reaches it, set insecure = true there, or pass --insecure");
    if (is_flag) throw invalid_argument("--", key, " ", problem);
    throw OptionError(node_key(node, key), problem);
  };
  check("listen", config.listen, overrides.listen.has_value(), config.store.node);
  check("http", config.http, overrides.http.has_value(), config.store.node);
  if (config.nodes.size() <= 1) return;
  for (const NodeEntry& node : config.nodes) {
    if (overrides.node) break;
    check("listen", node.listen, false, node.index);
    check("http", node.http, false, node.index);
  }
  if (!config.store.leads() || config.lead_peer.is_loopback()) return;
  check("peer", config.lead_peer, false, config.store.cluster.lead());
  if (access.has_tls()) return;
  throw OptionError(node_key(config.store.cluster.lead(), "peer"),
                    concat("is ", config.lead_peer.to_string(),
                           ", beyond loopback, and so needs mutual TLS: set cert_file, key_file "
                           "and ca_file under [tls]. ",
                           "To go without, set insecure = true under [cluster]"));
}

void read_tokens(AccessConfig& access, bool is_flag) {
  Tokens& tokens = access.tokens;
  if (access.token_file.empty()) return;
  if (is_flag) {
    tokens.write = read_token_file("--token-file", access.token_file);
  } else {
    blaming({"cluster", "token_file"},
            [&] { tokens.write = read_token_file("the file", access.token_file); });
  }
  if (access.read_token_file.empty()) return;
  blaming({"cluster", "read_token_file"}, [&] {
    tokens.read = read_token_file("the file", access.read_token_file);
    if (tokens.read == tokens.write)
      throw invalid_argument("it holds the same token as token_file");
  });
}

}  // namespace

void settle_access(NodeConfig& config, const ConfigOverrides& overrides) {
  if (!overrides.listens) return;
  AccessConfig& access = config.access;
  if (access.token_file.empty() && !access.read_token_file.empty()) {
    throw OptionError({"cluster", "read_token_file"},
                      "needs a token_file: without one, everybody may write");
  }
  choose_certificate(config);
  check_exposure(config, overrides);
  if (!overrides.opens_files) return;
  read_tokens(access, overrides.token_file.has_value());
  if (can_open_certificate(config, overrides)) {
    blaming(tls_key_path(config, "cert_file"),
            [&] { const Tls trial(Tls::Role::server, access.tls); });
  }
  if (!access.tls.ca_file.empty())
    blaming({"tls", "ca_file"}, [&] { const Tls trial(Tls::Role::client, access.tls); });
}

OptionError::Path tls_key_path(const NodeConfig& config, const char* key) {
  return has_own_certificate(config) ? node_key(config.store.node, key)
                                     : OptionError::Path{"tls", key};
}

bool can_open_certificate(const NodeConfig& config, const ConfigOverrides& overrides) {
  return overrides.opens_files && config.access.has_tls() &&
         (overrides.node || config.nodes.size() <= 1 || !has_own_certificate(config));
}

}  // namespace embank
