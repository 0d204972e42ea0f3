#pragma once

#include <functional>
#include <memory>

#include "core/model/access.h"
#include "core/model/address.h"

namespace embank {

// Authenticates connections between nodes, so that CAF reads no byte of a stranger. Both ends prove
// that they have the cluster's token, within mutual TLS if there are certificates. Only then does
// each get a plain socket, which the gate's thread relays through TLS. Safe for many threads.
class PeerGate {
 public:
  // The token may be empty, and so may the files. Throws Error if they cannot be used.
  PeerGate(std::string token, const TlsFiles& tls);
  ~PeerGate();

  // For the lead. The functions are called on the gate's thread, and `on_member` owns the socket.
  // Throws Error.
  void listen(const Address& address, std::function<void(int socket)> on_member,
              std::function<void(const std::string&)> warn);
  // Once this returns, the functions that listen() was given are no longer called.
  void stop_listening();

  // For a member: returns a socket to the lead within seconds, which the caller owns. Throws Error,
  // which is `unauthorized` if either end does not trust the other.
  int connect(const Address& lead);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace embank
