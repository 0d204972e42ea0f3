#include "client/transport/dialer.h"

#include "net/hedging.h"

namespace embank {

constexpr Clock::duration kPatienceForAddress = std::chrono::seconds(1);

// By the time that all addresses are overdue, a name may stand for another host, or the host may be
// back. TCP would take ever longer to find that out, so fresh attempts are made beside the first.
std::unique_ptr<Connection> Dialer::dial(const Deadline& deadline) {
  const Clock::duration round = kPatienceForAddress * static_cast<Clock::rep>(addresses() + 1);
  return hedged(
      deadline, round, AfterFailure::give_up,
      [&](const Deadline& own) { return dial_each_once(own); },
      [&](const Deadline& own) {
        bool maybe_delivered = false;
        return until_answered(own, maybe_delivered,
                              [&] { return dial_each_once(own.within(round)); });
      });
}

std::unique_ptr<Connection> Dialer::dial_each_once(const Deadline& deadline) {
  const std::size_t first = preferred_;
  const auto dial_address = [&](std::size_t offset, const Deadline& for_address) {
    const std::size_t index = (first + offset) % addresses();
    const std::vector<Endpoint> endpoints = resolve(addresses_[index], for_address);
    auto connection = first_to_answer(endpoints.size(), for_address, kPatienceForEndpoint,
                                      [&](std::size_t i, const Deadline& own) {
                                        return Connection::open(endpoints[i], options_, own);
                                      });
    preferred_ = index;
    shared_memory_ = connection->rpc().channel().is_in_memory();
    return connection;
  };
  return first_to_answer(addresses(), deadline, kPatienceForAddress, dial_address);
}

}  // namespace embank
