// The accepting end of sockets, for clients and for other nodes.
#pragma once

#include <kj/async-io.h>

#include <functional>

#include "base/rare_warning.h"
#include "core/cluster/address.h"

namespace embank {

// An accepted connection is closed once the other host has acknowledged nothing for this long. The
// system's default of two hours would leave a dead job in the way of its own restart.
inline constexpr int kSecondsUntilHostIsGone = 15;

// Throws Error.
kj::Own<kj::ConnectionReceiver> listen_on(const Address& address, kj::AsyncIoContext& io);

// Passes each new socket to `admit`. It never ends by itself, not even for lack of descriptors.
kj::Promise<void> accept_for_ever(kj::ConnectionReceiver& listener, kj::Timer& timer,
                                  std::function<void(kj::Own<kj::AsyncIoStream>)> admit,
                                  std::function<void(const std::string&)> warn);

// Resolves once the event loop has polled its sockets, which it does just before it fires timers.
inline kj::Promise<void> after_other_sockets(kj::Timer& timer) {
  return timer.atTime(timer.now());
}

}  // namespace embank
