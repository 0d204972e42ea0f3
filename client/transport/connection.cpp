#include "client/transport/connection.h"

#include <sys/socket.h>

#include "core/model/errors.h"
#include "net/shared_memory.h"
#include "net/tls.h"
#include "net/token_proof.h"

namespace embank {
namespace {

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

// Runs a step of the handshake, whose failures all mean that no call was delivered.
template <class Step>
auto Connection::while_opening(Step step) {
  try {
    return step();
  } catch (const NoAnswer& silence) {
    throw silence.undelivered();
  } catch (const kj::Exception& failure) {
    if (failure.getType() == kj::Exception::Type::UNIMPLEMENTED) {
      throw NoAnswer(ErrorKind::unavailable,
                     concat("node ", node_,
                            " runs an older release than this client: upgrade the nodes first"),
                     false);
    }
    if (const std::optional<std::string> objection = tls_objection(failure)) {
      throw Error(ErrorKind::unauthorized,
                  concat("TLS with node ", node_, " failed: ", *objection));
    }
    throw lost(failure, false);
  }
}

std::unique_ptr<Connection> Connection::open(const Endpoint& endpoint, const DialOptions& options,
                                             const Deadline& deadline) {
  kj::AutoCloseFd socket = connect_to(endpoint, deadline);
  const ForkGuard guard;
  const std::string own_address =
      options.transport == TransportChoice::automatic && stays_on_host(socket)
          ? own_address_of(socket)
          : "";
  kj::Own<Channel> channel = socket_channel(kj::mv(socket));
  if (options.tls) channel = options.tls->connect(kj::mv(channel), endpoint.address.host);
  std::unique_ptr<Connection> connection(
      new Connection(endpoint.address.to_string(), kj::mv(channel)));
  Greeting greeting = connection->greet(own_address, deadline);
  if (!own_address.empty() && !greeting.local_socket.empty()) {
    if (auto shared = connection->over_shared_memory(greeting, deadline)) connection.swap(shared);
  }
  connection->prove(greeting, options, deadline);
  return connection;
}

Connection::Greeting Connection::greet(const std::string& own_address, const Deadline& deadline) {
  return while_opening([&] {
    Exchange exchange(*this, deadline);
    auto request = exchange.store().greetRequest();
    if (!own_address.empty()) request.setFrom(wire::text(own_address));
    const auto reply = ask(exchange, kj::mv(request));
    id_ = reply.getConnection();
    const capnp::Data::Reader challenge = reply.getChallenge();
    return Greeting{{challenge.begin(), challenge.end()}, wire::read(reply.getLocalSocket())};
  });
}

// Gives the new connection, and its greeting in place of this one's. If it gives none, this serves.
std::unique_ptr<Connection> Connection::over_shared_memory(Greeting& greeting,
                                                           const Deadline& deadline) {
  const Deadline half = deadline.share(2);
  kj::Own<Channel> channel = join_shared_memory(greeting.local_socket, id_, half);
  if (channel.get() == nullptr) return nullptr;
  std::unique_ptr<Connection> shared(new Connection(node_, kj::mv(channel)));
  try {
    greeting = shared->greet("", half);
  } catch (const NoAnswer&) {
    return nullptr;
  }
  // Had the node died meanwhile, any process could have taken its socket's name.
  greet("", deadline);
  return shared;
}

void Connection::prove(const Greeting& greeting, const DialOptions& options,
                       const Deadline& deadline) {
  if (greeting.challenge.empty()) return;
  while_opening([&] {
    Exchange exchange(*this, deadline);
    auto request = exchange.store().proveRequest();
    request.setTls(options.tls != nullptr);
    if (!options.token.empty()) {
      const OpenSslGuard guard;
      const Proof proof =
          make_proof(options.token, client_role(request.getTls()), greeting.challenge);
      request.setProof({proof.data(), proof.size()});
    }
    ask(exchange, kj::mv(request));
  });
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

// A process that was spawned without fork's handlers may still have the socket for a moment.
Connection::~Connection() {
  shutdown(rpc_.channel().socket(), SHUT_RDWR);
}

void Connection::Exchange::wait() {
  Awaited* const own = &connection_.rpc_;
  // Slices are measured by the clock, because a split call consists of many short waits. An answer
  // that is here already counts, however late it is.
  while (!await_all({&own, 1}, connection_.poller_, next_check_)) {
    if (deadline_.passed()) {
      throw NoAnswer(ErrorKind::timeout,
                     concat("node ", connection_.node_, " did not answer within ",
                            deadline_.timeout_seconds(), " s"),
                     true);
    }
    const ForkGuard::Lift lift;
    deadline_.check_interrupt();
    if (watcher_) watcher_(connection_, deadline_);
    next_check_ = Clock::now() + deadline_.slice();
  }
  connection_.lent_.clear();
}

bool Connection::Exchange::pause(Clock::duration length) {
  const ForkGuard::Lift lift;
  return deadline_.time_for_node() > length && deadline_.pause(length);
}

}  // namespace embank
