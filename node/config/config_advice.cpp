#include "base/limits.h"
#include "net/tls.h"
#include "node/config/load_steps.h"

namespace embank {
namespace {

class Adviser {
 public:
  Adviser(const NodeConfig& config, const ConfigOverrides& overrides)
      : config_(config), overrides_(overrides) {
    review_ports();
    if (overrides.opens_files) review_secrets();
    if (can_open_certificate(config, overrides)) review_certificate();
    review_storage();
    review_training();
  }

  std::vector<OptionError> warnings;

 private:
  template <class... Pieces>
  void warn(OptionError::Path path, const Pieces&... pieces) {
    warnings.emplace_back(std::move(path), concat(pieces...));
  }

  bool is_exposed() const { return !config_.listen.is_loopback(); }

  void review_ports() {
    const AccessConfig& access = config_.access;
    if (is_exposed() || (config_.http && !config_.http->is_loopback())) {
      if (access.token_file.empty()) {
        warn({"cluster", "insecure"}, "lets in anyone who reaches this node: set a token_file");
      } else if (!access.clients_speak_tls()) {
        warn({"cluster", "token_file"},
             "is used beyond loopback with no TLS for clients, so whoever can watch the network "
             "sees the token of any browser or stock client, and all rows");
      }
    }
    const std::vector<NodeAddress>& nodes = config_.store.cluster.nodes();
    const auto is_local = [](const NodeAddress& node) {
      return Address::parse(node.address).is_loopback();
    };
    const auto local = std::ranges::find_if(nodes, is_local);
    if (local != nodes.end() && !std::ranges::all_of(nodes, is_local)) {
      warn(node_key(local - nodes.begin(), "listen"), "of node ", quote(local->name), " is ",
           local->address, ", which clients on the other nodes' machines cannot reach");
    }
  }

  void review_file(OptionError::Path path, const std::string& file) {
    using std::filesystem::perms;
    std::error_code unknown;
    const perms mode = std::filesystem::status(file, unknown).permissions();
    // A node that listens only on loopback is taken to be on a private machine.
    if (!unknown && is_exposed() && (mode & perms::others_read) != perms::none) {
      warn(std::move(path), "can be read by every user of this machine: chmod o-r ",
           printable(file));
    }
  }

  void review_secrets() {
    constexpr std::size_t kShortest = 16;
    const AccessConfig& access = config_.access;
    const auto check_token = [&](const char* key, const std::string& file,
                                 const std::string& token) {
      if (token.empty()) return;
      if (token.size() < kShortest)
        warn({"cluster", key},
             "holds a token that is short enough to guess: use `openssl rand -hex 32`");
      review_file({"cluster", key}, file);
    };
    check_token("token_file", access.token_file, access.tokens.write);
    check_token("read_token_file", access.read_token_file, access.tokens.read);
  }

  void review_certificate() {
    constexpr int kFewDays = 14;
    const StoreSettings& store = config_.store;
    const Address address = store.cluster.is_single()
                                ? config_.listen
                                : Address::parse(store.cluster.nodes()[store.node].address);
    const Tls tls(Tls::Role::server, config_.access.tls);
    const auto [expires, names_host] = tls.certificate(address.host);
    // In seconds, since a date centuries ahead does not fit the clock's own unit.
    const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
    const auto days = std::chrono::floor<std::chrono::days>(expires - now).count();
    const OptionError::Path path = tls_key_path(config_, "cert_file");
    if (days < kFewDays)
      warn(path, days < 0 ? "has expired"
                          : concat("expires within ", days + 1, days == 0 ? " day" : " days"));
    // Clients may know a node that is alone by any name.
    if (!names_host && !store.cluster.is_single()) {
      warn(path, "does not name ", address.host, ", so those who are sent there will not trust it");
    }
    review_file(tls_key_path(config_, "key_file"), config_.access.tls.key_file);
  }

  void review_storage() {
    const StorageSettings& storage = config_.store.storage;
    const bool is_this_machine = overrides_.node || config_.nodes.size() <= 1;
    if (const std::uint64_t usable = usable_memory();
        is_this_machine && config_.store.memory > usable) {
      warn(node_key(config_.store.node, "memory"), "is ", format_bytes(config_.store.memory),
           ", and this process may have ", format_bytes(usable),
           ": it would be killed or stalled before it refused rows");
    }
    if (!storage.has_checkpoints()) return;
    if (!storage.logs_changes() && !storage.every && !storage.every_versions) {
      warn({"checkpoint", "every"},
           "is never, and there is no log: a crash loses all since the last checkpoint that was "
           "asked for");
    }
  }

  void review_training() {
    const TrainingSettings& training = config_.store.training;
    if (training.mode == TrainingMode::sync && training.grads_to_wait == 1) {
      warn({"training", "mode"},
           "is sync, and grads_to_wait is 1: with several trainers, set it to their number");
    }
  }

  const NodeConfig& config_;
  const ConfigOverrides& overrides_;
};

}  // namespace

std::vector<OptionError> likely_mistakes(const NodeConfig& config,
                                         const ConfigOverrides& overrides) {
  if (!overrides.listens) return {};
  return Adviser(config, overrides).warnings;
}

}  // namespace embank
