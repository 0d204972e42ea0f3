#pragma once

#include <functional>
#include <memory>

#include "core/model/address.h"
#include "core/model/errors.h"
#include "core/model/settings.h"

namespace embank {

// Carries messages between the lead and its members, through CAF's distributed actors. Each member
// connects to the lead's actor, again and again if need be. The two compare their terms first, and
// then monitor each other. It opens no socket, and trusts those it is given. Safe for many threads.
class PeerLink {
 public:
  // They are called on any thread.
  struct Handlers {
    // As Engine::deliver.
    std::function<void(NodeNumber from, std::optional<std::string> message)> deliver;
    // Gives a connected socket within a few seconds, or throws. `unauthorized` is a refusal.
    std::function<int()> connect_to_lead;
    std::function<void(const std::string&)> warn;
    // The lead has refused this node, which it had never let in.
    std::function<void(const Error&)> refused;
    // One of the link's actors has died, so this node would stay cut off for ever.
    std::function<void(const char* reason)> died;
  };

  explicit PeerLink(const StoreSettings& settings);
  ~PeerLink();

  void start(const Address& lead, Handlers handlers);
  // For the lead: takes over the socket of a member that has connected.
  void admit(int socket);
  // Once this returns, no handler is called.
  void stop();

  // It is dropped if there is no link.
  void send(NodeNumber to, std::string message);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace embank
