#include "node/rpc/rpc_server.h"

#include <kj/async-unix.h>
#include <sys/socket.h>

#include "base/text.h"
#include "net/listening.h"
#include "net/socket.h"
#include "net/tls.h"

namespace embank {
namespace {

constexpr auto kTimeToLogIn = 10 * kj::SECONDS;
constexpr auto kTimeToBeIdle = std::chrono::seconds(1);
constexpr auto kTimeToHearRefusal = 1 * kj::SECONDS;
constexpr std::size_t kMostSurplus = 16;

// While nobody is short of room, stalled clients may hold this much, or a quarter of the budget.
constexpr std::uint64_t kStalledBytesTolerated = 3 * Caller::kBudget;

// A stream whose first byte is read ahead, to see whether TLS follows, and then given out again.
class Rewound final : public kj::AsyncIoStream {
 public:
  explicit Rewound(kj::Own<kj::AsyncIoStream> socket) : socket_(kj::mv(socket)) {}

  kj::Promise<bool> starts_with_tls() {
    constexpr kj::byte kHandshakeRecord = 0x16;
    return socket_->read(&first_, 1).then([this] { return first_ == kHandshakeRecord; });
  }

  kj::Promise<std::size_t> tryRead(void* buffer, std::size_t least, std::size_t most) override {
    if (most == 0 || std::exchange(gave_first_, true)) return socket_->tryRead(buffer, least, most);
    auto* const bytes = static_cast<kj::byte*>(buffer);
    bytes[0] = first_;
    if (least <= 1) return std::size_t{1};
    return socket_->tryRead(bytes + 1, least - 1, most - 1).then([](std::size_t count) {
      return count + 1;
    });
  }

  kj::Promise<void> write(const void* buffer, std::size_t size) override {
    return socket_->write(buffer, size);
  }
  kj::Promise<void> write(kj::ArrayPtr<const kj::ArrayPtr<const kj::byte>> pieces) override {
    return socket_->write(pieces);
  }
  kj::Promise<void> whenWriteDisconnected() override { return socket_->whenWriteDisconnected(); }
  void shutdownWrite() override { socket_->shutdownWrite(); }
  void getsockopt(int level, int option, void* value, kj::uint* size) override {
    socket_->getsockopt(level, option, value, size);
  }
  void getpeername(sockaddr* address, kj::uint* size) override {
    socket_->getpeername(address, size);
  }

 private:
  kj::Own<kj::AsyncIoStream> socket_;
  kj::byte first_ = 0;
  bool gave_first_ = false;
};

}  // namespace

RpcServer::RpcServer(Dispatcher& dispatcher, kj::Timer& timer, const Tls* tls,
                     std::size_t max_connections)
    : dispatcher_(dispatcher),
      context_{dispatcher, timer, tls != nullptr},
      tls_(tls),
      max_connections_(max_connections),
      tasks_(*this) {
  tasks_.add(watch());
}

kj::Promise<void> RpcServer::accept_from(kj::ConnectionReceiver& listener) {
  kj::Promise<void> accepting = accept_for_ever(
      listener, context_.timer,
      [this](kj::Own<kj::AsyncIoStream> socket) { admit(kj::mv(socket)); }, dispatcher_.warn());
  return accepting.attach(kj::defer([this] { dispatcher_.begin_stopping(); }));
}

void RpcServer::admit(kj::Own<kj::AsyncIoStream> socket) {
  KJ_IF_MAYBE (descriptor, socket->getFd()) stop_pacing_on_loopback(*descriptor);
  std::optional<Error> refusal;
  if (accepted_.size() - surplus_ >= max_connections_ && !make_room()) {
    const std::string text =
        concat("max_connections is ", max_connections_, ", and all of them are in use");
    dispatcher_.note(Traffic::too_many_connections,
                     concat("turned ", remote_address(*socket), " away: ", text));
    refusal = Error(ErrorKind::busy, "the node is busy: " + text);
    if (surplus_ == kMostSurplus) {
      drop(std::ranges::find_if(accepted_, [](const auto& each) {
             return each.second.is_surplus;
           })->first);
    }
    ++surplus_;
  }
  const std::uint64_t number = ++arrivals_;
  auto dropped = kj::newPromiseAndFulfiller<void>();
  accepted_.emplace(number,
                    Accepted{context_.timer.now(), refusal.has_value(), kj::mv(dropped.fulfiller)});
  dispatcher_.traffic().connections.set(accepted_.size());
  auto forget = kj::defer([this, number] { drop(number); });
  auto serving = tls_ != nullptr ? secure(number, kj::mv(socket), refusal)
                                 : serve(number, kj::mv(socket), refusal);
  tasks_.add(serving.exclusiveJoin(kj::mv(dropped.promise)).attach(kj::mv(forget)));
}

// Closes the oldest connection that has never made a call, or else the one idle longest.
bool RpcServer::make_room() {
  std::optional<std::uint64_t> idlest;
  Clock::time_point since = Clock::now() - kTimeToBeIdle;
  for (const auto& [number, client] : accepted_) {
    if (client.is_surplus) continue;
    const std::optional<Clock::time_point> active =
        client.connection != nullptr ? client.connection->caller()->last_active() : std::nullopt;
    if (active && *active >= since) continue;
    idlest = number;
    if (!active) break;
    since = *active;
  }
  if (idlest)
    drop(*idlest, Traffic::idle, concat("it was idle, and max_connections is ", max_connections_));
  return idlest.has_value();
}

kj::Promise<void> RpcServer::secure(std::uint64_t number, kj::Own<kj::AsyncIoStream> socket,
                                    std::optional<Error> refusal) {
  const std::string who = remote_address(*socket);
  auto stream = kj::heap<Rewound>(kj::mv(socket));
  kj::Promise<bool> is_tls = stream->starts_with_tls();
  return is_tls.then([=, this, stream = kj::mv(stream),
                      refusal = std::move(refusal)](bool speaks_tls) mutable {
    if (!speaks_tls) return serve(number, kj::mv(stream), tls_required());
    return tls_->accept(kj::mv(stream))
        .then([=, this](Tls::Stream secured) { return serve(number, kj::mv(secured), refusal); },
              [=, this](const kj::Exception& failure) -> kj::Promise<void> {
                if (const std::optional<std::string> objection = tls_objection(failure)) {
                  dispatcher_.note(Traffic::unauthorized,
                                   concat("TLS with ", who, " failed: ", *objection));
                }
                return kj::READY_NOW;
              });
  });
}

kj::Promise<void> RpcServer::serve(std::uint64_t number, kj::Own<kj::AsyncIoStream> socket,
                                   std::optional<Error> refusal) {
  const auto client = accepted_.find(number);
  if (client == accepted_.end()) return kj::READY_NOW;
  auto connection =
      std::make_shared<ClientConnection>(kj::mv(socket), context_, std::move(refusal));
  auto rpc = kj::heap(capnp::makeRpcServer(connection->network(), make_rpc_service(connection)));
  client->second.connection = connection.get();
  auto forget = kj::defer([this, number] { drop(number); });
  kj::Promise<void> ended = connection->network().onDisconnect();
  return ended.attach(kj::mv(forget)).attach(kj::mv(rpc)).attach(kj::mv(connection));
}

void RpcServer::drop(std::uint64_t number) {
  const auto gone = accepted_.extract(number);
  if (gone.empty()) return;
  surplus_ -= gone.mapped().is_surplus;
  gone.mapped().dropper->fulfill();
  dispatcher_.traffic().connections.set(accepted_.size());
}

void RpcServer::drop(std::uint64_t number, Traffic::Refusal reason, const std::string& because) {
  const ClientConnection* const connection = accepted_.at(number).connection;
  dispatcher_.note(
      reason, concat("closed ",
                     connection != nullptr ? "the connection of " + connection->caller()->address()
                                           : "a connection",
                     ": ", because));
  drop(number);
}

kj::Promise<void> RpcServer::watch() {
  std::vector<Stalled> stalled;
  for (auto next = accepted_.begin(); next != accepted_.end();) {
    const auto& [number, client] = *next++;
    const kj::Duration age = context_.timer.now() - client.arrived;
    const auto health = client.connection != nullptr ? client.connection->check_health()
                                                     : ClientConnection::Health();
    if (health.is_gone || (client.is_surplus && age > kTimeToHearRefusal)) {
      drop(number);
    } else if (age > kTimeToLogIn && (client.connection == nullptr ||
                                      client.connection->caller()->rights() == Rights::none)) {
      drop(number, Traffic::idle, "it did not log in within ten seconds");
    } else if (health.stalled_bytes > 0) {
      stalled.push_back({number, health});
    }
  }
  drop_some(std::move(stalled));
  for (const bool is_relayed : {false, true})
    dispatcher_.budget(is_relayed).release_finished_orphans();
  return context_.timer.afterDelay(500 * kj::MILLISECONDS).then([this] { return watch(); });
}

void RpcServer::drop_some(std::vector<Stalled> stalled) {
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

void RpcServer::taskFailed(kj::Exception&& failure) {
  if (failure.getType() == kj::Exception::Type::DISCONNECTED) return;
  dispatcher_.note(Traffic::bad_message,
                   "closed a connection: " + printable(failure.getDescription().cStr()));
}

}  // namespace embank
