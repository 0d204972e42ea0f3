#include "node/rpc/connection_list.h"

#include "base/text.h"
#include "net/shared_memory.h"

namespace embank {
namespace {

constexpr auto kTimeToBeIdle = std::chrono::seconds(1);
constexpr std::size_t kMostSurplus = 16;

// While nobody is short of room, stalled clients may hold this much, or a quarter of the budget.
constexpr std::uint64_t kStalledBytesTolerated = 3 * Caller::kBudget;

// Shared memory stays with its connection, so a quarter of max_bytes_in_flight is all that it gets.
std::size_t most_sharing(const FlightBudget& budget) {
  constexpr std::size_t kFewest = 8;
  return std::max(kFewest, budget.limit() / 4 / kSharedBytes);
}

}  // namespace

ConnectionList::ConnectionList(Dispatcher& dispatcher, std::size_t max_connections)
    : dispatcher_(dispatcher),
      max_connections_(max_connections),
      most_sharing_(most_sharing(dispatcher.budget(false))) {}

bool ConnectionList::has_room_to_share_memory() const {
  return sharing_ < most_sharing_ && entries_.size() - surplus_ < max_connections_;
}

bool ConnectionList::offer_shared_memory(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end() || !has_room_to_share_memory()) return false;
  return found->second->has_offer = true;
}

std::optional<ConnectionList::Admitted> ConnectionList::admit_shared(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end() || !std::exchange(found->second->has_offer, false) ||
      !has_room_to_share_memory()) {
    return std::nullopt;
  }
  found->second->replaced_at = Clock::now();
  return add({.address = found->second->connection->caller()->address(), .shares_memory = true});
}

ConnectionList::Admitted ConnectionList::admit(const std::string& address) {
  const std::lock_guard lock(mutex_);
  Admitted admitted{.address = address};
  if (entries_.size() - surplus_ >= max_connections_ && !make_room()) {
    const std::string text =
        concat("max_connections is ", max_connections_, ", and all of them are in use");
    dispatcher_.note(Traffic::too_many_connections, concat("turned ", address, " away: ", text));
    admitted.refusal = Error(ErrorKind::busy, "the node is busy: " + text);
    if (surplus_ == kMostSurplus) {
      const auto is_surplus = [](const auto& each) { return each.second.is_surplus; };
      drop(std::ranges::find_if(entries_, is_surplus)->first);
    }
  }
  return add(std::move(admitted));
}

ConnectionList::Admitted ConnectionList::add(Admitted admitted) {
  admitted.number = ++arrivals_;
  entries_.emplace(admitted.number, Entry{admitted.refusal.has_value(), admitted.shares_memory});
  surplus_ += admitted.refusal.has_value();
  sharing_ += admitted.shares_memory;
  update_gauges();
  return admitted;
}

// Closes a replaced connection, the oldest that has never made a call, or the one idle longest.
bool ConnectionList::make_room() {
  // A client that could not use the shared memory goes on with its first connection.
  const auto is_replaced = [](const auto& each) {
    const Entry& entry = each.second;
    return entry.replaced_at && entry.connection->caller()->last_active() < entry.replaced_at;
  };
  if (const auto found = std::ranges::find_if(entries_, is_replaced); found != entries_.end()) {
    drop(found->first);
    return true;
  }
  std::optional<std::uint64_t> idlest;
  Clock::time_point since = Clock::now() - kTimeToBeIdle;
  for (const auto& [number, entry] : entries_) {
    if (entry.is_surplus) continue;
    const std::optional<Clock::time_point> active =
        entry.connection != nullptr ? entry.connection->caller()->last_active() : std::nullopt;
    if (active && *active >= since) continue;
    idlest = number;
    if (!active) break;
    since = *active;
  }
  if (idlest)
    drop(*idlest, Traffic::idle, concat("it was idle, and max_connections is ", max_connections_));
  return idlest.has_value();
}

void ConnectionList::update_gauges() {
  dispatcher_.traffic().connections.set(entries_.size());
  dispatcher_.traffic().shared_memory_connections.set(sharing_);
}

void ConnectionList::on_drop(std::uint64_t number, std::function<void()> close) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(number);
  found != entries_.end() ? void(found->second.close = std::move(close)) : close();
}

void ConnectionList::attach(std::uint64_t number, const ClientConnection& connection) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(number);
  if (found == entries_.end()) return;
  by_id_[connection.id()] = &found->second;
  found->second.connection = &connection;
}

void ConnectionList::drop(std::uint64_t number) {
  const std::lock_guard lock(mutex_);
  const auto gone = entries_.extract(number);
  if (gone.empty()) return;
  const Entry& entry = gone.mapped();
  surplus_ -= entry.is_surplus;
  sharing_ -= entry.shares_memory;
  if (entry.connection != nullptr) by_id_.erase(entry.connection->id());
  if (entry.close) entry.close();
  update_gauges();
}

void ConnectionList::drop(std::uint64_t number, Traffic::Refusal reason,
                          const std::string& because) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(number);
  if (found == entries_.end()) return;
  const ClientConnection* const connection = found->second.connection;
  dispatcher_.note(
      reason, concat("closed ",
                     connection != nullptr ? "the connection of " + connection->caller()->address()
                                           : "a connection",
                     ": ", because));
  drop(number);
}

std::optional<ConnectionList::View> ConnectionList::inspect(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return std::nullopt;
  const ClientConnection& connection = *found->second->connection;
  return View{connection.bytes_received(), connection.is_held_back()};
}

void ConnectionList::report(std::uint64_t number, const ClientConnection::Health& health) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(number);
  if (found != entries_.end()) found->second.health = health;
}

void ConnectionList::drop_stalled() {
  struct Stalled {
    std::uint64_t number = 0;
    ClientConnection::Health health;
  };
  const std::lock_guard lock(mutex_);
  std::vector<Stalled> stalled;
  for (const auto& [number, entry] : entries_) {
    if (entry.health.stalled_bytes > 0) stalled.push_back({number, entry.health});
  }
  const bool was_short =
      std::max(dispatcher_.budget(false).was_short(), dispatcher_.budget(true).was_short());
  const std::uint64_t tolerated =
      std::max(was_short ? 0 : kStalledBytesTolerated, dispatcher_.budget(false).limit() / 4);
  std::uint64_t total = 0;
  for (const auto& [number, health] : stalled)
    total += health.waits_for_room ? 0 : health.stalled_bytes;
  std::ranges::sort(stalled, std::greater(),
                    [](const Stalled& each) { return each.health.stalled_bytes; });
  const auto close = [&](const Stalled& each) {
    drop(each.number, Traffic::stalled,
         concat("it held ", format_bytes(each.health.stalled_bytes),
                " of max_bytes_in_flight, and moved hardly any bytes"));
  };
  bool found_culprit = false;
  for (const Stalled& each : stalled) {
    const bool is_in_the_way =
        total > tolerated || (was_short && each.health.stalled_bytes > FlightBudget::kAllowance);
    if (each.health.waits_for_room || !is_in_the_way) continue;
    total -= each.health.stalled_bytes;
    found_culprit = true;
    close(each);
  }
  // Clients that wait for the room that a stalled one held may be stalled too, and finding out one
  // by one would take minutes. A good client among them just connects again.
  for (const Stalled& each : stalled) {
    if (found_culprit && each.health.waits_for_room) close(each);
  }
}

}  // namespace embank
