// What a connection gathers over several calls, for one call to take. Any error ends it.
#pragma once

#include <map>

#include "node/rpc/client_connection.h"
#include "schemas/splitting.h"

namespace embank {

class SplitChange {
 public:
  void begin(std::uint64_t declared_bytes, const StoreSettings& settings);
  // `read` gives the parts of the link's latest message.
  void add(ClientConnection& link, const std::function<MessageParts()>& read);

  struct Whole {
    MessageParts parts;
    std::uint64_t message_bytes = 0;
  };
  Whole finish(ClientConnection& link, const std::function<MessageParts()>& read);

 private:
  struct Open {
    std::uint64_t missing_bytes = 0;
    std::uint64_t room = 0;  // For its messages and the lists of its parts.
    Whole whole;
    std::vector<ClientConnection::Charge> charges;
  };

  std::optional<Open> open_;
};

class GatheredExtra {
 public:
  void add(ClientConnection& link, const std::string& name, std::span<const std::byte> bytes,
           const StoreSettings& settings);
  Extra take();

 private:
  std::map<std::string, std::vector<std::byte>> parts_;
  std::uint64_t bytes_ = 0;
  ClientConnection::Charge charge_;
};

}  // namespace embank
