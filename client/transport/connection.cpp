#include "client/transport/connection.h"

#include <poll.h>
#include <sys/socket.h>

#include "core/model/errors.h"
#include "net/tls.h"
#include "net/token_proof.h"

namespace embank {
namespace {

schema::Store::Client bootstrap(capnp::RpcSystem<capnp::rpc::twoparty::VatId>& system) {
  capnp::MallocMessageBuilder message(4);
  auto server = message.initRoot<capnp::rpc::twoparty::VatId>();
  server.setSide(capnp::rpc::twoparty::Side::SERVER);
  return system.bootstrap(server).castAs<schema::Store>();
}

// This does not ask the loop's timer, which stands still between calls.
kj::TimePoint kj_time_in(Clock::duration length) {
  return kj::systemPreciseMonotonicClock().now() +
         std::chrono::nanoseconds(length).count() * kj::NANOSECONDS;
}

// For the calls that concern the connection itself. Throws the node's refusal.
template <class Params, class Results>
capnp::Response<Results> ask(Connection::Exchange& exchange,
                             capnp::Request<Params, Results> request) {
  auto reply = exchange.send(request);
  if (const auto refusal = failure_of([&] { wire::read(reply.getStatus()); }))
    throw_refusal(*refusal);
  return reply;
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

std::unique_ptr<Connection> Connection::open(const Endpoint& endpoint,
                                             const Credentials& credentials,
                                             const Deadline& deadline) {
  kj::AutoCloseFd socket = connect_to(endpoint, deadline);
  const OpenSslGuard guard;
  std::unique_ptr<Connection> connection;
  try {
    connection.reset(new Connection(endpoint.address.to_string(), kj::mv(socket)));
    connection->shake_hands(endpoint.address.host, credentials, deadline);
  } catch (const NoAnswer& silence) {
    throw NoAnswer(silence.kind(), silence.what(), false);
  } catch (const kj::Exception& failure) {
    if (!connection) {  // Such as when no descriptor is left for the event loop.
      throw NoAnswer(ErrorKind::unavailable,
                     concat("cannot connect: ", failure.getDescription().cStr()), false);
    }
    if (failure.getType() == kj::Exception::Type::UNIMPLEMENTED) {
      throw NoAnswer(ErrorKind::unavailable,
                     concat("node ", connection->node_,
                            " runs an older release than this client: upgrade the nodes first"),
                     false);
    }
    if (const std::optional<std::string> objection = tls_objection(failure)) {
      throw Error(ErrorKind::unauthorized,
                  concat("TLS with node ", connection->node_, " failed: ", *objection));
    }
    throw connection->lost(failure, false);
  }
  return connection;
}

void Connection::shake_hands(const std::string& host, const Credentials& credentials,
                             const Deadline& deadline) {
  Exchange exchange(*this, deadline);
  kj::Own<kj::AsyncIoStream> stream = socket_stream(port_, socket_.get(), bytes_);
  if (credentials.tls) stream = exchange.wait(credentials.tls->connect(kj::mv(stream), host));
  rpc_ = kj::heap<Rpc>(kj::mv(stream));
  const auto greeting = ask(exchange, exchange.store().greetRequest());
  id_ = greeting.getConnection();
  const capnp::Data::Reader challenge = greeting.getChallenge();
  if (challenge.size() == 0) return;

  auto prove = exchange.store().proveRequest();
  prove.setTls(credentials.tls != nullptr);
  if (!credentials.token.empty()) {
    const Proof proof = make_proof(credentials.token, client_role(prove.getTls()),
                                   {challenge.begin(), challenge.size()});
    prove.setProof({proof.data(), proof.size()});
  }
  ask(exchange, kj::mv(prove));
}

void Connection::ping() {
  auto request = rpc_->store.inspectRequest();
  request.setConnection(id_);
  rpc_->ping = request.send().ignoreResult().eagerlyEvaluate([](kj::Exception&&) {});
}

Connection::View Connection::ask_about(std::uint64_t id, const Deadline& deadline) {
  Exchange exchange(*this, deadline);
  try {
    auto request = exchange.store().inspectRequest();
    request.setConnection(id);
    const auto reply = ask(exchange, kj::mv(request));
    return {reply.getOpen(), reply.getHeldBack(), reply.getBytesReceived()};
  } catch (const kj::Exception& failure) {
    throw lost(failure, false);
  }
}

NoAnswer Connection::lost(const kj::Exception& failure, bool maybe_delivered) const {
  return {ErrorKind::unavailable,
          concat("lost the connection to node ", node_, ": ",
                 printable(failure.getDescription().cStr())),
          maybe_delivered};
}

Connection::~Connection() {
  // Unsent messages may refer to arrays that are gone. After this, no write can read them.
  shutdown(socket_, SHUT_RDWR);
  const OpenSslGuard guard;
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

void Connection::Exchange::wait_for(kj::Promise<void> answer) {
  waiting_ = true;
  // Slices are measured by the clock, because a split call consists of many short waits.
  if (Clock::now() >= next_check_) end_slice();
  if (connection_.poller_.poll([&] { return answer.poll(*wait_scope_); })) {
    answer.wait(*wait_scope_);
    waiting_ = false;
    return;
  }
  kj::ForkedPromise<void> answered = answer.fork();
  while (waiting_) {
    if (Clock::now() >= next_check_) end_slice();
    answered.addBranch()
        .then([this] { waiting_ = false; })
        .exclusiveJoin(connection_.port_.getTimer().atTime(kj_time_in(next_check_ - Clock::now())))
        .wait(*wait_scope_);
  }
}

bool Connection::Exchange::pause(Clock::duration length) {
  if (deadline_.time_for_node() <= length) return false;
  wait_for(connection_.port_.getTimer().atTime(kj_time_in(length)));
  return true;
}

void Connection::Exchange::end_slice() {
  check_deadline();
  if (watcher_) watcher_(connection_, deadline_);
  next_check_ = Clock::now() + deadline_.slice();
}

void Connection::Exchange::check_deadline() {
  if (deadline_.passed()) {
    throw NoAnswer(ErrorKind::timeout,
                   concat("node ", connection_.node_, " did not answer within ",
                          deadline_.timeout_seconds(), " s"),
                   true);
  }
  // This may run a signal handler that calls the store, and a thread can be in one loop only.
  wait_scope_.reset();
  KJ_DEFER(wait_scope_.emplace(connection_.loop_));
  const ForkGuard::Lift lift;
  deadline_.check_interrupt();
}

}  // namespace embank
