#include "actors/caf/peer_link.h"

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/io/scribe.hpp>
#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <condition_variable>
#include <thread>

#include "actors/cluster/peer_messages.h"
#include "base/assert.h"

namespace embank {
namespace {

constexpr auto kGreetingTime = std::chrono::seconds(2);

// CAF names a published actor by a port number. Nothing listens on this port.
constexpr std::uint16_t kActorPort = 1;

// A lead that is started together with its members gets this long before they warn of it.
constexpr auto kTimeBeforeWarning = std::chrono::seconds(2);

// Shorter than a heartbeat, so that a member is back soon after its lead is.
constexpr auto kPauseBetweenAttempts = std::chrono::milliseconds(100);
constexpr auto kLinkTimeout = kBeatsUntilDown * kHeartbeat;

// A restarted member is refused with this text until its old link times out, so it keeps trying.
constexpr const char* kNameIsTaken = "another process is connected under that name";
constexpr std::uint32_t kAttemptsWhileTaken = 2 * kLinkTimeout / kPauseBetweenAttempts;

// The link has two CAF messages. They must never change, or two releases could not even tell each
// other that their protocol versions differ. schemas/peer.capnp specifies the terms and the bytes.
//
//   join_atom, name, node number, terms, actor -> the reason to refuse, or ""
//   node number of the sender, bytes
struct LinkConfig : caf::actor_system_config {
  LinkConfig() {
    load<caf::io::middleman>();
    set("scheduler.policy", caf::atom("sharing"));
    set("scheduler.max-threads", 1);
    set("middleman.workers", 0);
    // Without these, a link to a frozen node, or through a broken network, would stay for ever.
    set("middleman.heartbeat-interval", caf::timespan(kLinkTimeout / 5));
    set("middleman.connection-timeout", caf::timespan(kLinkTimeout));
  }
};

class CafLink final : public PeerLink {
 public:
  explicit CafLink(const StoreSettings& settings)
      : settings_(settings), terms_(terms_of(settings)), peers_(settings.cluster.nodes().size()) {}
  ~CafLink() override { stop(); }

  void start(const Address& lead, Handlers handlers) override {
    handlers_ = std::move(handlers);
    self_ = system_.spawn(
        [](caf::event_based_actor* self, CafLink* link) { return link->make_behavior(self); },
        this);
    if (!settings_.leads()) connector_ = std::thread([this, lead] { keep_connecting(lead); });
  }

  void admit(int socket) override {
    EMBANK_ASSERT(settings_.leads());
    caf::anon_send(broker(), caf::publish_atom::value, scribe_for(socket), kActorPort,
                   caf::actor_cast<caf::strong_actor_ptr>(self_), std::set<std::string>());
  }

  void stop() override {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    lock.unlock();
    changed_.notify_all();
    if (connector_.joinable()) connector_.join();
    if (self_) caf::anon_send_exit(std::exchange(self_, nullptr), caf::exit_reason::user_shutdown);
    system_.await_all_actors_done();
    lock.lock();
    std::ranges::fill(peers_, nullptr);
  }

  void send(NodeNumber to, std::string message) override {
    if (const caf::actor receiver = peer(to))
      caf::anon_send(receiver, settings_.node, std::move(message));
  }

 private:
  caf::actor broker() {
    return system_.middleman().named_broker<caf::io::basp_broker>(caf::atom("BASP"));
  }

  caf::io::scribe_ptr scribe_for(int socket) {
    return system_.middleman().backend().new_scribe(socket);
  }

  caf::behavior make_behavior(caf::event_based_actor* self) {
    const auto die = [this] {
      handlers_.died("the link to the other nodes failed, most likely for lack of memory");
    };
    self->set_exception_handler([die](std::exception_ptr&) -> caf::error {
      die();
      return caf::exit_reason::unhandled_exception;
    });
    self->monitor(broker());
    self->set_down_handler([this, die, network = broker().address()](const caf::down_msg& down) {
      down.source == network ? die() : on_link_down(down.source);
    });
    self->set_default_handler(caf::drop);
    return {
        [this, self](caf::join_atom, const std::string& name, NodeNumber node,
                     const std::string& terms, const caf::actor& member) {
          std::string refusal = difference_in_terms(terms_, terms);
          if (refusal.empty() &&
              (node >= peers_.size() || node == settings_.cluster.lead() || !member)) {
            refusal = "it has no place in the cluster";
          }
          if (refusal.empty() && peer(node) && peer(node) != member) refusal = kNameIsTaken;
          if (refusal.empty())
            link(self, node, member);
          else
            warn_once(concat("node ", quote(name), " is refused, because ", refusal));
          return refusal;
        },
        // Sent by this member's own connecting thread, once the lead has accepted it.
        [this, self](caf::link_atom, const caf::actor& lead) {
          link(self, settings_.cluster.lead(), lead);
          handlers_.deliver(settings_.cluster.lead(), "");
          return true;
        },
        [this](NodeNumber from, std::string& message) {
          if (from < peers_.size() && peer(from)) handlers_.deliver(from, std::move(message));
        },
    };
  }

  caf::actor peer(NodeNumber node) {
    const std::lock_guard lock(mutex_);
    return peers_.at(node);
  }

  void link(caf::event_based_actor* self, NodeNumber node, const caf::actor& other) {
    self->monitor(other);
    const std::lock_guard lock(mutex_);
    peers_[node] = other;
  }

  void on_link_down(const caf::actor_addr& gone) {
    const std::lock_guard lock(mutex_);
    for (NodeNumber node = 0; node < peers_.size(); ++node) {
      if (!peers_[node] || peers_[node].address() != gone) continue;
      peers_[node] = nullptr;
      if (!stopping_) handlers_.deliver(node, std::nullopt);
    }
    changed_.notify_all();
  }

  void warn_once(const std::string& text) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(last_warning_, text) != text) handlers_.warn(text);
  }

  void on_refusal(const Error& refusal) {
    was_accepted_ ? warn_once(refusal.what()) : handlers_.refused(refusal);
  }

  void keep_connecting(const Address& lead) {
    const caf::scoped_actor caller(system_, true);
    auto away_since = std::chrono::steady_clock::now();
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      lock.unlock();
      bool linked = false;
      const std::optional<Error> problem = failure_of([&] { linked = try_to_join(caller, lead); });
      if (problem && problem->kind() == ErrorKind::unauthorized) {
        on_refusal(*problem);
      } else if (problem && std::chrono::steady_clock::now() - away_since > kTimeBeforeWarning) {
        warn_once(concat("the lead's peer port is out of reach: ", problem->what()));
      }
      if (!linked) handlers_.deliver(settings_.cluster.lead(), std::nullopt);
      lock.lock();
      if (linked) {
        changed_.wait(lock, [&] { return stopping_ || !peers_[settings_.cluster.lead()]; });
        away_since = std::chrono::steady_clock::now();
        last_warning_.clear();
      }
      changed_.wait_for(lock, kPauseBetweenAttempts, [&] { return stopping_; });
    }
  }

  // CAF's own connect has no deadline, so its broker is given a socket that is already connected.
  bool try_to_join(const caf::scoped_actor& caller, const Address& address) {
    const int socket = handlers_.connect_to_lead();
    const auto ignore = [](const caf::error&) {};
    caf::actor lead;
    caller
        ->request(broker(), kGreetingTime, caf::connect_atom::value, scribe_for(socket), kActorPort)
        .receive([&](const caf::node_id&, const caf::strong_actor_ptr& found,
                     const std::set<std::string>&) { lead = caf::actor_cast<caf::actor>(found); },
                 ignore);
    if (!lead) throw Error(ErrorKind::unavailable, "no lead answers at " + address.to_string());
    std::optional<std::string> refusal;
    caller
        ->request(lead, kGreetingTime, caf::join_atom::value, settings_.node_name, settings_.node,
                  terms_, self_)
        .receive([&](const std::string& answer) { refusal = answer; }, ignore);
    times_taken_ = refusal == kNameIsTaken ? times_taken_ + 1 : 0;
    if (times_taken_ > 0 && times_taken_ < kAttemptsWhileTaken) return false;
    if (refusal && !refusal->empty()) {
      on_refusal(invalid_argument(settings_.cluster.describe(settings_.cluster.lead()),
                                  " refuses node ", quote(settings_.node_name), ", because ",
                                  printable(*refusal)));
    }
    if (refusal != "") return false;
    caller->request(self_, caf::infinite, caf::link_atom::value, lead).receive([](bool) {}, ignore);
    return was_accepted_ = true;
  }

  const StoreSettings& settings_;
  const std::string terms_;
  Handlers handlers_;
  LinkConfig config_;
  caf::actor_system system_{config_};
  caf::actor self_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<caf::actor> peers_;
  std::string last_warning_;
  bool stopping_ = false;
  bool was_accepted_ = false;
  std::uint32_t times_taken_ = 0;
  std::thread connector_;
};

}  // namespace

std::unique_ptr<PeerLink> make_peer_link(const StoreSettings& settings) {
  return std::make_unique<CafLink>(settings);
}

}  // namespace embank
