#include "node/rpc/connection_group.h"

#include "base/text.h"
#include "node/rpc/rpc_service.h"

namespace embank {

constexpr auto kTimeToLogIn = 10 * kj::SECONDS;
constexpr auto kTimeToHearRefusal = 1 * kj::SECONDS;

ConnectionGroup::ConnectionGroup(ServerContext& context, kj::Timer& timer)
    : context_(context), timer_(timer), tasks_(*this) {
  tasks_.add(watch());
}

void ConnectionGroup::serve(ConnectionList::Admitted admitted,
                            kj::Promise<ClientConnection::Link> link) {
  const std::uint64_t number = admitted.number;
  auto forgetting = kj::defer([this, number] { forget(number); });
  members_.emplace(number, Member{timer_.now(), admitted.refusal.has_value()});
  Wakeup dropped = make_wakeup();
  context_.connections.on_drop(number, std::move(dropped.wake));
  auto serving =
      link.then([this, admitted = std::move(admitted)](ClientConnection::Link open) mutable {
        return converse(std::move(admitted), std::move(open));
      });
  tasks_.add(serving.exclusiveJoin(kj::mv(dropped.woken)).attach(kj::mv(forgetting)));
}

kj::Promise<void> ConnectionGroup::converse(ConnectionList::Admitted admitted,
                                            ClientConnection::Link link) {
  const std::uint64_t number = admitted.number;
  if (!link.refusal) link.refusal = std::move(admitted.refusal);
  auto connection = std::make_shared<ClientConnection>(std::move(link), context_, timer_);
  auto rpc = kj::heap(capnp::makeRpcServer(connection->network(), make_rpc_service(connection)));
  auto forgetting = kj::defer([this, number] { forget(number); });
  members_.at(number).connection = connection.get();
  context_.connections.attach(number, *connection);
  kj::Promise<void> ended = connection->network().onDisconnect();
  return ended.attach(kj::mv(forgetting)).attach(kj::mv(rpc)).attach(kj::mv(connection));
}

void ConnectionGroup::forget(std::uint64_t number) {
  context_.connections.drop(number);
  members_.erase(number);
}

kj::Promise<void> ConnectionGroup::watch() {
  ConnectionList& list = context_.connections;
  for (const auto& [number, member] : members_) {
    const kj::Duration age = timer_.now() - member.arrived;
    const auto health = member.connection != nullptr ? member.connection->check_health()
                                                     : ClientConnection::Health();
    if (health.is_gone || (member.is_surplus && age > kTimeToHearRefusal)) {
      list.drop(number);
    } else if (age > kTimeToLogIn && (member.connection == nullptr ||
                                      member.connection->caller()->rights() == Rights::none)) {
      list.drop(number, Traffic::idle, "it did not log in within ten seconds");
    } else {
      list.report(number, health);
    }
  }
  return timer_.afterDelay(kBetweenHealthChecks).then([this] { return watch(); });
}

void ConnectionGroup::taskFailed(kj::Exception&& failure) {
  if (failure.getType() == kj::Exception::Type::DISCONNECTED) return;
  context_.dispatcher.note(Traffic::bad_message,
                           "closed a connection: " + printable(failure.getDescription().cStr()));
}

}  // namespace embank
