#pragma once

#include <kj/exception.h>

#include <optional>
#include <string>

#include "net/channel.h"

struct ssl_st;

namespace embank {

// Speaks TLS over another channel, and takes over the connection, which Tls has set up.
kj::Own<Channel> tls_channel(ssl_st* connection, kj::Own<Channel> plain);

// What TLS objected to, or nothing if the connection merely broke.
std::optional<std::string> tls_objection(const kj::Exception& failure);

}  // namespace embank
