#include "node/rpc/serving_thread.h"

#include <kj/debug.h>
#include <sys/socket.h>

#include "net/background_task.h"
#include "net/channel_stream.h"
#include "net/shared_memory.h"
#include "net/tls.h"

namespace embank {
namespace {

// Sends KJ's own messages to the node's log, at a limited rate, since a client can provoke them.
class LibraryLog final : public kj::ExceptionCallback {
 public:
  explicit LibraryLog(const Dispatcher::Log& warn) : warn_(warn) {}

  void logMessage(kj::LogSeverity, const char*, int, int, kj::String&& text) override {
    if (const auto line = lines_.pass(concat("RPC: ", printable(text.cStr())))) warn_(*line);
  }

 private:
  const Dispatcher::Log& warn_;
  RareWarning lines_;
};

// Looks at the first byte that arrives, and leaves it in the socket.
kj::Promise<bool> starts_with_tls(kj::UnixEventPort::FdObserver& observer, int socket) {
  constexpr kj::byte kHandshakeRecord = 0x16;
  kj::byte first = 0;
  if (recv(socket, &first, 1, MSG_PEEK) >= 0 || errno != EAGAIN) return first == kHandshakeRecord;
  return observer.whenBecomesReadable().then(
      [&observer, socket] { return starts_with_tls(observer, socket); });
}

}  // namespace

ServingThread::ServingThread(ServerContext& context, const Tls* tls)
    : context_(context), tls_(tls) {
  std::promise<void> started;
  std::future<void> has_started = started.get_future();
  start_thread([&] {
    thread_ = std::jthread([this, started = std::move(started)]() mutable {
      try {
        run(started);
      } catch (const kj::Exception& failure) {
        if (stop_) throw;  // It was serving, so the node ends.
        started.set_exception(std::make_exception_ptr(
            Error(ErrorKind::unavailable,
                  concat("cannot start a thread for clients: ", failure.getDescription().cStr()))));
      }
    });
  });
  has_started.get();
}

ServingThread::~ServingThread() {
  stop_();
}

void ServingThread::run(std::promise<void>& started) {
  const LibraryLog library_log(context_.dispatcher.warn());
  PollingPort port;
  KJ_DEFER(port.scope().cancelAllDetached());
  ConnectionGroup group(context_, port.getTimer());
  Wakeup stop = make_wakeup();
  port_ = &port;
  group_ = &group;
  executor_ = &kj::getCurrentThreadExecutor();
  stop_ = std::move(stop.wake);
  started.set_value();
  stop.woken.wait(port.scope());
}

kj::Promise<void> ServingThread::take(ConnectionList::Admitted admitted, kj::AutoCloseFd socket) {
  ++load_;
  auto counted = kj::defer([this] { --load_; });
  return executor_->executeAsync([this, admitted = std::move(admitted), socket = kj::mv(socket),
                                  counted = kj::mv(counted)]() mutable {
    auto link =
        kj::evalNow([&] { return open(kj::mv(socket), admitted.address, admitted.shares_memory); });
    group_->serve(std::move(admitted),
                  link.then([counted = kj::mv(counted)](ClientConnection::Link open) mutable {
                    open.stream = open.stream.attach(kj::mv(counted));
                    return open;
                  }));
  });
}

kj::Promise<ClientConnection::Link> ServingThread::open(kj::AutoCloseFd socket,
                                                        const std::string& address,
                                                        bool shares_memory) {
  if (shares_memory) return link_over(offer_shared_memory(kj::mv(socket)), address);
  if (tls_ == nullptr) return link_over(socket_channel(kj::mv(socket)), address);
  using Observer = kj::UnixEventPort::FdObserver;
  struct Unread {
    kj::AutoCloseFd socket;
    kj::Own<Observer> observer;
  };
  auto unread = kj::heap(Unread{kj::mv(socket)});
  unread->observer = kj::heap<Observer>(*port_, unread->socket, Observer::OBSERVE_READ);
  auto is_tls = starts_with_tls(*unread->observer, unread->socket);
  return is_tls.then([this, address, unread = kj::mv(unread)](
                         bool speaks_tls) mutable -> kj::Promise<ClientConnection::Link> {
    unread->observer = nullptr;
    if (speaks_tls) return secure(kj::mv(unread->socket), address);
    ClientConnection::Link plain = link_over(socket_channel(kj::mv(unread->socket)), address);
    plain.refusal = tls_required();
    return plain;
  });
}

kj::Promise<ClientConnection::Link> ServingThread::secure(kj::AutoCloseFd socket,
                                                          const std::string& address) {
  ClientConnection::Link link = link_over(tls_->accept(socket_channel(kj::mv(socket))), address);
  kj::Promise<void> opened = kj::downcast<ChannelStream>(*link.stream).opened();
  return opened.then([link = std::move(link)]() mutable { return std::move(link); },
                     [this, address](const kj::Exception& failure) -> ClientConnection::Link {
                       if (const std::optional<std::string> objection = tls_objection(failure)) {
                         context_.dispatcher.note(
                             Traffic::unauthorized,
                             concat("TLS with ", address, " failed: ", *objection));
                       }
                       throw_disconnected("TLS has failed");
                     });
}

ClientConnection::Link ServingThread::link_over(kj::Own<Channel> channel,
                                                const std::string& address) {
  const auto state = [&own = *channel] { return own.state(); };
  return {kj::heap<ChannelStream>(*port_, kj::mv(channel)), state, address};
}

}  // namespace embank
