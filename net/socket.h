#pragma once

#include <kj/async-io.h>
#include <kj/async-unix.h>
#include <sys/socket.h>

#include "core/cluster/address.h"
#include "net/retry.h"

namespace embank {

// One of the IP addresses that an address's name stands for.
struct Endpoint {
  Address address;
  sockaddr_storage ip{};
  socklen_t ip_size = 0;
};

// How long one endpoint is tried before the next is tried beside it, as in RFC 8305.
inline constexpr Clock::duration kPatienceForEndpoint = std::chrono::milliseconds(250);

// Gives at least one endpoint, in the order in which to try them. Throws NoAnswer.
std::vector<Endpoint> resolve(const Address& address, const Deadline& deadline);

// A connected, non-blocking socket. Throws NoAnswer.
kj::AutoCloseFd connect_to(const Endpoint& endpoint, const Deadline& deadline);

// Connects to whichever of the address's endpoints accepts first.
kj::AutoCloseFd connect_to(const Address& address, const Deadline& deadline);

// Picks a congestion control without pacing for a connected socket on loopback, where pacing such
// as BBR's halves the speed. Any other route keeps the system's choice.
void stop_pacing_on_loopback(int socket);

struct ByteCounts {
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
};

// KJ's own socket streams are tied to one thread's event loop. This one runs on any event port.
// It adds what it moves to `counts`, which must outlive it.
kj::Own<kj::AsyncIoStream> socket_stream(kj::UnixEventPort& port, int socket, ByteCounts& counts);

}  // namespace embank
