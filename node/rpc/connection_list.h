#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "node/rpc/client_connection.h"

namespace embank {

// All of a node's client connections, on whichever thread. It keeps max_connections, and closes
// those that are idle when there are too many, or that hold memory and make no progress.
// Thread-safe.
class ConnectionList {
 public:
  ConnectionList(Dispatcher& dispatcher, std::size_t max_connections);

  struct Admitted {
    std::uint64_t number = 0;
    std::string address;
    std::optional<Error> refusal;  // It is beyond max_connections, and is kept just to be told so.
    bool shares_memory = false;
  };
  Admitted admit(const std::string& address);

  // Whether there is room for the client of that connection to open one in shared memory. If so,
  // admit_shared lets one in, under the same address. Both take a ClientConnection::id.
  bool offer_shared_memory(std::uint64_t id);
  std::optional<Admitted> admit_shared(std::uint64_t id);

  // `close` is called once, on any thread, when it leaves the list: at once, if it has already.
  void on_drop(std::uint64_t number, std::function<void()> close);
  // After its handshake. It must be dropped before it is destroyed.
  void attach(std::uint64_t number, const ClientConnection& connection);
  void drop(std::uint64_t number);
  void drop(std::uint64_t number, Traffic::Refusal reason, const std::string& because);

  struct View {
    std::uint64_t bytes_received = 0;
    bool is_held_back = false;
  };
  // By ClientConnection::id.
  std::optional<View> inspect(std::uint64_t id);

  void report(std::uint64_t number, const ClientConnection::Health& health);
  // Call it about twice a second. It goes by the latest reports.
  void drop_stalled();

 private:
  struct Entry {
    bool is_surplus = false;
    bool shares_memory = false;
    bool has_offer = false;
    // When its client went on in shared memory. It is then about to close this one.
    std::optional<Clock::time_point> replaced_at;
    std::function<void()> close;
    const ClientConnection* connection = nullptr;  // Null during a handshake.
    ClientConnection::Health health;
  };

  Admitted add(Admitted admitted);
  bool has_room_to_share_memory() const;
  bool make_room();
  void update_gauges();

  Dispatcher& dispatcher_;
  const std::size_t max_connections_;
  const std::size_t most_sharing_;
  std::recursive_mutex mutex_;
  std::map<std::uint64_t, Entry> entries_;  // The oldest first.
  std::unordered_map<std::uint64_t, Entry*> by_id_;
  std::size_t surplus_ = 0;
  std::size_t sharing_ = 0;
  std::uint64_t arrivals_ = 0;
};

}  // namespace embank
