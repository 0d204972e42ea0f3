#pragma once

#include <kj/async-io.h>
#include <kj/async-unix.h>

#include "client/transport.h"

namespace embank {

// A connected, non-blocking socket. Throws NoAnswer.
kj::AutoCloseFd connect_to(const Address& address, const Deadline& deadline);

// The same within a second, for the caller to close.
int connect_briefly(const Address& address);

// For a connected TCP socket. Loopback has no congestion, and a control that paces its packets,
// such as BBR, halves the speed there. Any other route keeps the system's choice.
void stop_pacing_on_loopback(int socket);

// KJ's own socket streams are tied to one thread's event loop. This one runs on any event port.
kj::Own<kj::AsyncIoStream> socket_stream(kj::UnixEventPort& port, int socket);

}  // namespace embank
