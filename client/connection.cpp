#include "client/connection.h"

#include <poll.h>
#include <sys/socket.h>

#include "client/socket.h"
#include "client/tls.h"
#include "core/errors.h"

namespace embank {
namespace {

schema::Store::Client bootstrap(capnp::RpcSystem<capnp::rpc::twoparty::VatId>& system) {
  capnp::MallocMessageBuilder message(4);
  auto server = message.initRoot<capnp::rpc::twoparty::VatId>();
  server.setSide(capnp::rpc::twoparty::Side::SERVER);
  return system.bootstrap(server).castAs<schema::Store>();
}

// The loop's own clock stands still between calls.
kj::TimePoint kj_time_in(Clock::duration length) {
  return kj::systemPreciseMonotonicClock().now() +
         std::chrono::nanoseconds(length).count() * kj::NANOSECONDS;
}

}  // namespace

void throw_refusal(const Error& refusal) {
  if (refusal.kind() != ErrorKind::busy) throw Error(refusal);
  throw NoAnswer(ErrorKind::unavailable, refusal.what(), false);
}

Connection::Rpc::Rpc(kj::Own<kj::AsyncIoStream> stream)
    : bytes(kj::mv(stream)),
      messages(*bytes),
      network(messages, capnp::rpc::twoparty::Side::CLIENT, reader_options()),
      system(capnp::makeRpcClient(network)),
      store(bootstrap(system)) {}

Connection::Connection(const Address& address, const Deadline& deadline)
    : node_(address.to_string()), socket_(connect_to(address, deadline)) {}

std::unique_ptr<Connection> Connection::open(const Address& address, const Credentials& credentials,
                                             const Deadline& deadline) {
  std::unique_ptr<Connection> connection(new Connection(address, deadline));
  try {
    connection->shake_hands(address.host, credentials, deadline);
  } catch (const NoAnswer& silence) {
    throw NoAnswer(silence.kind(), silence.what(), false);
  } catch (const kj::Exception& failure) {
    if (const std::optional<std::string> objection = tls_objection(failure)) {
      throw Error(ErrorKind::unauthorized,
                  concat("TLS with node ", connection->node_, " failed: ", *objection));
    }
    throw NoAnswer(ErrorKind::unavailable,
                   concat("lost the connection to node ", connection->node_, ": ",
                          printable(failure.getDescription().cStr())),
                   false);
  }
  return connection;
}

void Connection::shake_hands(const std::string& host, const Credentials& credentials,
                             const Deadline& deadline) {
  Turn turn(*this, deadline);
  kj::Own<kj::AsyncIoStream> stream = socket_stream(port_, socket_.get());
  if (credentials.tls) stream = turn.wait(credentials.tls->connect(kj::mv(stream), host));
  rpc_ = kj::heap<Rpc>(kj::mv(stream));
  if (credentials.token.empty()) return;
  auto login = turn.store().loginRequest();
  login.setToken(wire::text(credentials.token));
  const auto reply = turn.wait<capnp::Response<schema::Store::LoginResults>>(login.send());
  if (const auto refusal = failure_of([&] { wire::read(reply.getStatus()); }))
    throw_refusal(*refusal);
  has_served = true;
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

void Connection::Turn::wait_for(kj::Promise<void> answer) {
  waiting_ = true;
  // By the clock, because a split call is many short waits.
  if (Clock::now() >= next_check_) check_deadline();
  if (connection_.poller_.poll([&] { return answer.poll(*scope_); })) {
    answer.wait(*scope_);
    waiting_ = false;
    return;
  }
  kj::ForkedPromise<void> answered = answer.fork();
  while (waiting_) {
    if (Clock::now() >= next_check_) check_deadline();
    answered.addBranch()
        .then([this] { waiting_ = false; })
        .exclusiveJoin(connection_.port_.getTimer().atTime(kj_time_in(next_check_ - Clock::now())))
        .wait(*scope_);
  }
}

bool Connection::Turn::pause(Clock::duration length) {
  if (deadline_.time_for_node() <= length) return false;
  wait_for(connection_.port_.getTimer().atTime(kj_time_in(length)));
  return true;
}

void Connection::Turn::check_deadline() {
  if (deadline_.passed()) {
    throw NoAnswer(ErrorKind::timeout,
                   concat("node ", connection_.node_, " did not answer within ",
                          deadline_.timeout_seconds(), " s"),
                   true);
  }
  // This may run a signal handler that calls the store, and a thread can be in one loop only.
  scope_.reset();
  KJ_DEFER(scope_.emplace(connection_.loop_));
  deadline_.check_interrupt();
  next_check_ = Clock::now() + deadline_.slice();
}

}  // namespace embank
