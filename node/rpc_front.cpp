#include "node/rpc_front.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

namespace embank {
namespace {

constexpr auto kPause = 250 * kj::MILLISECONDS;

}  // namespace

RpcFront::RpcFront(NodeParts node, kj::Timer& timer) : node_(node), timer_(timer), tasks_(*this) {
  tasks_.add(watch_readers());
}

kj::Promise<void> RpcFront::accept_from(kj::ConnectionReceiver& listener) {
  const auto again = [this, &listener] { return accept_from(listener); };
  if (droppers_.size() >= kMostClients) return timer_.afterDelay(kPause).then(kj::cp(again));
  return kj::evalNow([&] { return listener.accept(); })
      .then([this](kj::Own<kj::AsyncIoStream> socket) { admit(kj::mv(socket)); })
      .catch_([this](const kj::Exception& failure) {
        // Most likely out of descriptors. The clients wait in the backlog until some are free.
        spdlog::warn("cannot accept a client: {}", failure.getDescription().cStr());
        return timer_.afterDelay(kPause);
      })
      .then(kj::cp(again));
}

void RpcFront::admit(kj::Own<kj::AsyncIoStream> socket) {
  const int on = 1;
  socket->setsockopt(IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  socket->setsockopt(SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  auto link = std::make_shared<ClientLink>(kj::mv(socket));
  auto rpc = kj::heap(capnp::makeRpcServer(link->network(), make_rpc_service(node_, link)));
  auto drop = kj::newPromiseAndFulfiller<void>();
  droppers_[link.get()] = kj::mv(drop.fulfiller);
  auto forget = kj::defer([this, key = link.get()] { droppers_.erase(key); });
  auto ended = link->network().onDisconnect().exclusiveJoin(kj::mv(drop.promise));
  tasks_.add(ended.attach(kj::mv(forget)).attach(kj::mv(rpc)).attach(kj::mv(link)));
}

kj::Promise<void> RpcFront::watch_readers() {
  std::uint64_t unsent = 0;
  for (const auto& each : droppers_) unsent += each.first->unsent_bytes();
  for (auto& [link, dropper] : droppers_) {
    const ClientLink::Health health = link->check_health();
    if (health == ClientLink::Health::gone) dropper->fulfill();
    if (health != ClientLink::Health::not_reading || unsent <= kMostUnsentBytes) continue;
    spdlog::warn("dropped a client that left {} of replies unread",
                 format_bytes(link->unsent_bytes()));
    unsent -= link->unsent_bytes();
    dropper->fulfill();
  }
  return timer_.afterDelay(4 * kPause).then([this] { return watch_readers(); });
}

void RpcFront::taskFailed(kj::Exception&& failure) {
  spdlog::warn("dropped a client: {}", printable(failure.getDescription().cStr()));
}

}  // namespace embank
