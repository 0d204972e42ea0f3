#include "net/listening.h"

#include <linux/tcp.h>
#include <netinet/in.h>

#include <utility>

#include "core/model/errors.h"

namespace embank {
namespace {

// A Unix socket has none of these options, and needs none.
void probe_while_idle(int socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket, level, option, &value, sizeof value);
  };
  constexpr int kIdleSeconds = 1;
  set(IPPROTO_TCP, TCP_KEEPIDLE, kIdleSeconds);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(IPPROTO_TCP, TCP_KEEPCNT, kSecondsUntilHostIsGone - kIdleSeconds);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
}

struct Acceptor {
  kj::Promise<void> run() {
    return kj::evalNow([&] { return listener.accept(); })
        .then([this](kj::Own<kj::AsyncIoStream> socket) {
          probe_while_idle(socket->getFd().orDefault(-1));
          admit(kj::mv(socket));
        })
        .then([this]() -> kj::Promise<void> {
          constexpr std::uint32_t kMostInARow = 8;
          if (++accepted % kMostInARow != 0) return kj::READY_NOW;
          return after_other_sockets(timer);
        })
        .catch_([this](const kj::Exception& failure) {
          // Most likely out of descriptors. The others wait in the backlog until some are free.
          const auto text = failures.pass(
              concat("cannot accept a connection: ", printable(failure.getDescription().cStr())));
          if (text) warn(*text);
          return timer.afterDelay(100 * kj::MILLISECONDS);
        })
        .then([this] { return run(); });
  }

  kj::ConnectionReceiver& listener;
  kj::Timer& timer;
  std::function<void(kj::Own<kj::AsyncIoStream>)> admit;
  std::function<void(const std::string&)> warn;
  RareWarning failures;
  std::uint32_t accepted = 0;
};

}  // namespace

kj::Own<kj::ConnectionReceiver> listen_on(const Address& address, kj::AsyncIoContext& io) {
  try {
    return io.provider->getNetwork().parseAddress(address.to_string()).wait(io.waitScope)->listen();
  } catch (const kj::Exception& failure) {
    throw Error(ErrorKind::unavailable, concat("cannot listen on ", address.to_string(), ": ",
                                               failure.getDescription().cStr()));
  }
}

kj::Promise<void> accept_for_ever(kj::ConnectionReceiver& listener, kj::Timer& timer,
                                  std::function<void(kj::Own<kj::AsyncIoStream>)> admit,
                                  std::function<void(const std::string&)> warn) {
  auto acceptor = kj::heap(Acceptor{listener, timer, std::move(admit), std::move(warn)});
  kj::Promise<void> accepting = acceptor->run();
  return accepting.attach(kj::mv(acceptor));
}

}  // namespace embank
