#include "client/connection.h"

#include <poll.h>
#include <sys/socket.h>

#include "client/socket.h"
#include "core/text.h"

namespace embank {
namespace {

schema::Store::Client bootstrap(capnp::RpcSystem<capnp::rpc::twoparty::VatId>& system) {
  capnp::MallocMessageBuilder message(4);
  auto server = message.initRoot<capnp::rpc::twoparty::VatId>();
  server.setSide(capnp::rpc::twoparty::Side::SERVER);
  return system.bootstrap(server).castAs<schema::Store>();
}

}  // namespace

Connection::Rpc::Rpc(kj::UnixEventPort& port, int socket)
    : bytes(socket_stream(port, socket)),
      messages(*bytes),
      network(messages, capnp::rpc::twoparty::Side::CLIENT, reader_options()),
      system(capnp::makeRpcClient(network)),
      store(bootstrap(system)) {}

Connection::Connection(const Address& address, const Deadline& deadline)
    : node_(address.to_string()), socket_(connect_to(address, deadline)) {
  const kj::WaitScope scope(loop_);
  rpc_ = kj::heap<Rpc>(port_, socket_.get());
}

Connection::~Connection() {
  // Unsent messages may refer to arrays that are gone. After this, no write can read them.
  shutdown(socket_, SHUT_RDWR);
  kj::runCatchingExceptions([&] {
    kj::WaitScope scope(loop_);
    rpc_ = nullptr;
    scope.cancelAllDetached();
  });
}

bool Connection::was_closed() const {
  pollfd closed{.fd = socket_, .events = POLLRDHUP};
  return poll(&closed, 1, 0) > 0;
}

kj::Promise<void> Connection::Turn::watch_deadline() {
  // The loop's own clock stands still between calls.
  const kj::TimePoint next = kj::systemPreciseMonotonicClock().now() +
                             std::chrono::nanoseconds(deadline_.slice()).count() * kj::NANOSECONDS;
  return connection_.port_.getTimer().atTime(next).then([this]() -> kj::Promise<void> {
    try {
      if (deadline_.passed()) {
        throw NoAnswer(ErrorKind::timeout,
                       concat("node ", connection_.node_, " did not answer within ",
                              deadline_.timeout_seconds(), " s"),
                       true);
      }
      deadline_.check_interrupt();
    } catch (...) {
      interruption_ = std::current_exception();
      return KJ_EXCEPTION(FAILED, "interrupted");
    }
    return watch_deadline();
  });
}

}  // namespace embank
