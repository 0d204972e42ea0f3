#include "node/rpc/rpc_server.h"

#include "base/limits.h"
#include "base/text.h"
#include "net/channel_stream.h"
#include "net/listening.h"
#include "net/shared_memory.h"
#include "net/socket.h"

namespace embank {
namespace {

// Copying and encrypting a step's rows is about as much work as applying it, so on a large machine
// half of the cores suffice.
unsigned serving_threads() {
  constexpr unsigned kMost = 16;
  const unsigned cores = usable_cores();
  return std::min({cores, std::max(2U, cores / 2), kMost});
}

}  // namespace

RpcServer::RpcServer(Dispatcher& dispatcher, kj::AsyncIoContext& io, const Tls* tls,
                     std::size_t max_connections)
    : timer_(io.provider->getTimer()),
      connections_(dispatcher, max_connections),
      context_{dispatcher, connections_, tls != nullptr},
      tasks_(*this) {
  try {
    LocalListener local = listen_locally();
    local_listener_ = io.lowLevelProvider->wrapListenSocketFd(kj::mv(local.socket));
    context_.local_socket = local.name;
  } catch (const kj::Exception& failure) {
    dispatcher.warn()(concat("clients on this host will use TCP, since there is no Unix socket: ",
                             printable(failure.getDescription().cStr())));
  }
  for (unsigned i = serving_threads(); i > 0; --i) threads_.emplace_back(context_, tls);
  tasks_.add(watch());
}

kj::Promise<void> RpcServer::accept_from(kj::ConnectionReceiver& listener) {
  kj::Promise<void> accepting = accept(listener, false);
  if (local_listener_.get() != nullptr) {
    accepting = accepting.exclusiveJoin(accept(*local_listener_, true));
  }
  // The Unix socket stays bound, so that no other process can take the name that clients are told.
  return accepting.attach(kj::defer([this] { context_.dispatcher.begin_stopping(); }));
}

kj::Promise<void> RpcServer::accept(kj::ConnectionReceiver& listener, bool shares_memory) {
  const auto on_socket = [this, shares_memory](kj::Own<kj::AsyncIoStream> stream) {
    admit(socket_of(kj::mv(stream)), shares_memory);
  };
  return accept_for_ever(listener, timer_, on_socket, context_.dispatcher.warn());
}

void RpcServer::admit(kj::AutoCloseFd socket, bool shares_memory) {
  if (!shares_memory) stop_pacing_on_loopback(socket);
  std::optional<ConnectionList::Admitted> admitted =
      shares_memory ? connections_.admit_shared(claimed_connection(socket))
                    : connections_.admit(remote_address(socket));
  if (!admitted) return;  // The client goes on over TCP.
  ServingThread& thread = *std::ranges::min_element(threads_, {}, &ServingThread::load);
  tasks_.add(thread.take(std::move(*admitted), kj::mv(socket)));
}

kj::Promise<void> RpcServer::watch() {
  connections_.drop_stalled();
  for (const bool is_relayed : {false, true})
    context_.dispatcher.budget(is_relayed).release_finished_orphans();
  return timer_.afterDelay(kBetweenHealthChecks).then([this] { return watch(); });
}

void RpcServer::taskFailed(kj::Exception&& failure) {
  context_.dispatcher.note(Traffic::bad_message,
                           "closed a connection: " + printable(failure.getDescription().cStr()));
}

}  // namespace embank
