#pragma once

#include <functional>
#include <memory>

#include "core/cluster/address.h"
#include "core/model/access.h"

namespace embank {

// Authenticates connections between nodes, so that CAF reads no byte of a stranger. Both ends prove
// that they have the cluster's token, within mutual TLS if there are certificates. Only then does
// each get a plain socket, which the gate's thread relays through TLS. Safe for many threads.
class PeerGate {
 public:
  virtual ~PeerGate() = default;

  // For the lead. The functions are called on the gate's thread, and `on_member` owns the socket.
  // Throws Error.
  virtual void listen(const Address& address, std::function<void(int socket)> on_member,
                      std::function<void(const std::string&)> warn) = 0;
  // Once this returns, the functions that listen() was given are no longer called.
  virtual void stop_listening() = 0;

  // For a member: returns a socket to the lead within seconds, which the caller owns. Throws Error,
  // which is `unauthorized` if either end does not trust the other.
  virtual int connect(const Address& lead) = 0;
};

// The token may be empty, and so may the files. Throws Error if they cannot be used.
std::unique_ptr<PeerGate> make_peer_gate(std::string token, const TlsFiles& tls);

}  // namespace embank
