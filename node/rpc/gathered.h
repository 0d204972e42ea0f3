// Data that is too large for one message, which a connection collects over several calls for a last
// call to take. Any error discards what was collected.
#pragma once

#include <map>

#include "node/rpc/client_connection.h"
#include "schemas/splitting.h"

namespace embank {

// The parts of a change, from beginSplit and addParts.
class SplitChange {
 public:
  void begin(std::uint64_t declared_bytes, const StoreSettings& settings);
  // `read` gives the parts of the connection's latest message.
  void add(ClientConnection& connection, const std::function<MessageParts()>& read);

  struct Whole {
    MessageParts parts;
    std::uint64_t message_bytes = 0;
  };
  Whole finish(ClientConnection& connection, const std::function<MessageParts()>& read);

 private:
  struct Open {
    std::uint64_t missing_bytes = 0;
    std::uint64_t room = 0;  // The memory that its further messages and parts may hold.
    Whole whole;
    std::vector<Caller::Charge> charges;
  };

  std::optional<Open> open_;
};

// The next checkpoint's `extra`, from addExtra.
class GatheredExtra {
 public:
  void add(ClientConnection& connection, const std::string& name, std::span<const std::byte> bytes,
           const StoreSettings& settings);
  Extra take();

 private:
  std::map<std::string, std::vector<std::byte>> parts_;
  std::uint64_t bytes_ = 0;
  Caller::Charge charge_;
};

}  // namespace embank
