#pragma once

#include <kj/io.h>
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

// Waits for one of poll()'s events. Gives false if the deadline passed first.
bool await_event(int socket, short events, const Deadline& deadline);

// Whether a connected TCP socket leads to an address of this host.
bool stays_on_host(int socket);

// "HOST:PORT" of either end.
std::string own_address_of(int socket);
std::string remote_address(int socket);

}  // namespace embank
