#pragma once

#include <functional>
#include <memory>

#include "core/cluster/address.h"
#include "core/model/errors.h"
#include "core/model/settings.h"

namespace embank {

// Carries messages between the lead and its members, through CAF's distributed actors. Each member
// keeps trying to connect to the lead, which checks its terms; the two then monitor each other. The
// link opens no socket, and trusts those that it is given: see PeerGate. Safe for many threads.
class PeerLink {
 public:
  // These may be called on any thread.
  struct Handlers {
    // An empty message says that the link to the lead is up, and no message that a link is down.
    std::function<void(NodeNumber from, std::optional<std::string> message)> deliver;
    // Returns a connected socket within seconds, or throws. `unauthorized` counts as a refusal.
    std::function<int()> connect_to_lead;
    std::function<void(const std::string&)> warn;
    // The lead has refused this node. If it had ever accepted it, `warn` is called instead.
    std::function<void(const Error&)> refused;
    // One of the link's actors has died, so this node would stay cut off for ever.
    std::function<void(const char* reason)> died;
  };

  virtual ~PeerLink() = default;

  virtual void start(const Address& lead, Handlers handlers) = 0;
  // For the lead: takes over the socket of a member that has connected.
  virtual void admit(int socket) = 0;
  // Once this returns, no handler is called.
  virtual void stop() = 0;

  // Does not wait. The message is dropped if that node is not connected.
  virtual void send(NodeNumber to, std::string message) = 0;
};

// The settings must outlive the link.
std::unique_ptr<PeerLink> make_peer_link(const StoreSettings& settings);

}  // namespace embank
