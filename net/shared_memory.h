// A channel between two processes of one host: a ring of bytes in shared memory for each direction.
// A Unix socket hands the memory over, wakes an end that sleeps, and shows when an end is gone.
//
// The node trusts nothing in that memory. It keeps its own positions, checks those of the client,
// and copies each message out before it looks at it. The memory is sealed at its size, so a client
// cannot make the node's accesses fault.
#pragma once

#include <string>

#include "net/channel.h"
#include "net/deadline.h"

namespace embank {

// What one connection maps, at most, on each side.
extern const std::size_t kSharedBytes;

// A Unix socket at which a node hands out shared memory. Its name is random, and abstract: it is no
// file, and only processes of the same network namespace find it.
struct LocalListener {
  kj::AutoCloseFd socket;
  std::string name;
};

// Throws kj::Exception.
LocalListener listen_locally();

// A client names its own socket after the id of the TCP connection on which it was offered shared
// memory. This gives that id, for an accepted socket, or 0.
std::uint64_t claimed_connection(int socket);

// The node's end, for a socket that such a listener has accepted. Throws kj::Exception.
kj::Own<Channel> offer_shared_memory(kj::AutoCloseFd socket);

// The client's end. It is null if the system or the node does not give it. Hold a ForkGuard.
kj::Own<Channel> join_shared_memory(const std::string& name, std::uint64_t connection,
                                    const Deadline& deadline);

}  // namespace embank
