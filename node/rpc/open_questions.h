#pragma once

#include <capnp/message.h>

#include <cstdint>
#include <unordered_set>
#include <vector>

namespace embank {

// Keeps a client to the part of the RPC protocol that the schema needs. With the rest, such as
// calls on the result of a call that waits, it could make the RPC system hold memory that nobody
// counts.
class OpenQuestions {
 public:
  // Call it for each message that arrives. Throws kj::Exception, which closes the connection.
  void inspect(capnp::MessageReader& message);

  // What the RPC system keeps for the calls that the client has not finished, beyond the usual few.
  std::uint64_t excess_bytes() const;

 private:
  std::vector<std::uint32_t> bootstraps_;
  std::unordered_set<std::uint32_t> calls_;
};

}  // namespace embank
