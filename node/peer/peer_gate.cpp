#include "node/peer/peer_gate.h"

#include <kj/debug.h>
#include <sys/socket.h>

#include <future>
#include <map>
#include <thread>

#include "core/model/errors.h"
#include "net/channel_stream.h"
#include "net/listening.h"
#include "net/socket.h"
#include "net/tls.h"
#include "node/peer/peer_proof.h"

namespace embank {
namespace {

using Stream = kj::Own<kj::AsyncIoStream>;

constexpr auto kTimeToProve = 2 * kj::SECONDS;
constexpr std::size_t kMostUnproven = 64;  // Beyond this, the oldest connection is closed.
constexpr auto kOwnedSocket = kj::LowLevelAsyncIoProvider::TAKE_OWNERSHIP |
                              kj::LowLevelAsyncIoProvider::ALREADY_CLOEXEC |
                              kj::LowLevelAsyncIoProvider::ALREADY_NONBLOCK;

// Copies until `from` ends. KJ's pumpTo is not implemented for every kind of stream.
kj::Promise<void> relay(kj::AsyncIoStream& from, kj::AsyncIoStream& to,
                        kj::ArrayPtr<kj::byte> buffer) {
  return from.tryRead(buffer.begin(), 1, buffer.size())
      .then([&from, &to, buffer](std::size_t count) -> kj::Promise<void> {
        if (count == 0) return kj::READY_NOW;
        return to.write(buffer.begin(), count).then([&from, &to, buffer] {
          return relay(from, to, buffer);
        });
      });
}

class ThreadedGate final : public PeerGate, private kj::TaskSet::ErrorHandler {
 public:
  ThreadedGate(std::string token, const TlsFiles& files) : token_(std::move(token)) {
    if (!files.cert_file.empty()) tls_.emplace(Tls::Role::peer, files);
    std::promise<void> started;
    std::future<void> has_started = started.get_future();
    thread_ = std::jthread([this, started = std::move(started)]() mutable {
      try {
        run(started);
      } catch (...) {
        started.set_exception(std::current_exception());
      }
    });
    has_started.get();
  }

  ~ThreadedGate() noexcept override { ending_->fulfill(); }

  void listen(const Address& address, std::function<void(int)> on_member,
              std::function<void(const std::string&)> warn) override {
    on_member_ = std::move(on_member);
    warn_ = std::move(warn);
    const auto failure = executor_->executeSync([&] {
      return kj::evalNow(
                 [&] { return io_->provider->getNetwork().parseAddress(address.to_string()); })
          .then([this](kj::Own<kj::NetworkAddress> found) {
            auto listener = found->listen();
            auto accepting = accept_for_ever(
                *listener, timer(), [this](Stream socket) { on_connection(kj::mv(socket)); },
                warn_);
            accepting_ = accepting.attach(kj::mv(listener)).eagerlyEvaluate(nullptr);
            return std::string();
          })
          .catch_(
              [](const kj::Exception& cause) { return printable(cause.getDescription().cStr()); });
    });
    if (failure.empty()) return;
    throw Error(ErrorKind::unavailable,
                concat("cannot listen for other nodes on ", address.to_string(), ": ", failure));
  }

  void stop_listening() override {
    executor_->executeSync([this] { close_port(); });
  }

  int connect(const Address& lead) override {
    kj::Own<Channel> channel = socket_channel(connect_to(lead, Deadline(std::chrono::seconds(1))));
    if (tls_) channel = tls_->connect(kj::mv(channel), lead.host);
    Handshake handshake =
        executor_->executeSync([&] { return authenticate(kj::mv(channel), prove_as_member); });
    if (handshake.socket.get() >= 0) return handshake.socket.release();
    if (handshake.is_distrust) {
      throw Error(ErrorKind::unauthorized, concat("this node and the lead at ", lead.to_string(),
                                                  " do not trust each other: ", handshake.problem));
    }
    throw Error(ErrorKind::unavailable, concat("no lead answers at ", lead.to_string(),
                                               ", or only one of the two has [tls]"));
  }

 private:
  // The result of authenticating a connection: a socket, or else the problem.
  struct Handshake {
    kj::AutoCloseFd socket;
    std::string problem;
    bool is_distrust = false;
  };

  void run(std::promise<void>& started) {
    kj::AsyncIoContext io = kj::setupAsyncIo();
    kj::TaskSet tasks(*this);
    auto end = kj::newPromiseAndCrossThreadFulfiller<void>();
    io_ = &io;
    tasks_ = &tasks;
    executor_ = &kj::getCurrentThreadExecutor();
    ending_ = kj::mv(end.fulfiller);
    started.set_value();
    end.promise.wait(io.waitScope);
    close_port();
  }

  void close_port() {
    accepting_ = nullptr;
    unproven_.clear();
  }

  void on_connection(Stream socket) {
    if (unproven_.size() == kMostUnproven) unproven_.erase(unproven_.begin());
    const std::uint64_t number = ++arrivals_;
    kj::Own<Channel> channel = socket_channel(socket_of(kj::mv(socket)));
    const std::string who = remote_address(channel->socket());
    if (tls_) channel = tls_->accept(kj::mv(channel));
    auto passing = authenticate(kj::mv(channel), prove_as_lead);
    unproven_.emplace(
        number, passing
                    .then([this, number, who](Handshake handshake) {
                      if (handshake.socket.get() >= 0) {
                        on_member_(handshake.socket.release());
                      } else if (const auto text = strangers_.pass(concat(
                                     "refused ", who, " at the peer port: ", handshake.problem))) {
                        warn_(*text);
                      }
                      // Erased later, because a promise must not destroy itself.
                      tasks_->add(kj::evalLater([this, number] { unproven_.erase(number); }));
                    })
                    .eagerlyEvaluate(nullptr));
  }

  kj::Promise<Handshake> authenticate(kj::Own<Channel> channel, decltype(&prove_as_lead) prove) {
    auto opening = kj::heap<ChannelStream>(io_->unixEventPort, kj::mv(channel));
    kj::Promise<void> opened = opening->opened();
    auto proving = opened.then([this, prove, stream = Stream(kj::mv(opening))]() mutable {
      kj::Promise<bool> proof = prove(*stream, token_);
      return proof.then([this, stream = kj::mv(stream)](bool is_right) mutable {
        if (!is_right) return Handshake{nullptr, "the token_file of the two differs", true};
        return Handshake{socket_for(kj::mv(stream))};
      });
    });
    return timer()
        .timeoutAfter(kTimeToProve, kj::mv(proving))
        .catch_([](const kj::Exception& failure) {
          const std::optional<std::string> objection = tls_objection(failure);
          return Handshake{
              nullptr,
              objection ? "TLS failed: " + *objection : printable(failure.getDescription().cStr()),
              objection.has_value()};
        });
  }

  kj::AutoCloseFd socket_for(Stream stream) {
    if (!tls_) return socket_of(kj::mv(stream));
    std::array<int, 2> ends{};
    KJ_SYSCALL(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()));
    kj::AutoCloseFd outer(ends[0]);
    Stream inner = io_->lowLevelProvider->wrapSocketFd(ends[1], kOwnedSocket);
    constexpr std::size_t kPiece = std::size_t{16} << 10;
    auto buffer = kj::heapArray<kj::byte>(2 * kPiece);
    auto passing = relay(*stream, *inner, buffer.slice(0, kPiece))
                       .exclusiveJoin(relay(*inner, *stream, buffer.slice(kPiece, 2 * kPiece)))
                       .exclusiveJoin(inner->whenWriteDisconnected());
    tasks_->add(passing.attach(kj::mv(stream), kj::mv(inner), kj::mv(buffer)));
    return outer;
  }

  kj::Timer& timer() { return io_->provider->getTimer(); }
  // A failed relay closes its sockets, which is how CAF learns of it.
  void taskFailed(kj::Exception&&) override {}

  const std::string token_;
  std::optional<Tls> tls_;
  std::function<void(int)> on_member_;
  std::function<void(const std::string&)> warn_;
  const kj::Executor* executor_ = nullptr;
  kj::Own<kj::CrossThreadPromiseFulfiller<void>> ending_;

  // Only the gate's thread uses these.
  kj::AsyncIoContext* io_ = nullptr;
  kj::TaskSet* tasks_ = nullptr;
  kj::Promise<void> accepting_ = nullptr;
  std::map<std::uint64_t, kj::Promise<void>> unproven_;
  std::uint64_t arrivals_ = 0;
  RareWarning strangers_;

  std::jthread thread_;
};

}  // namespace

std::unique_ptr<PeerGate> make_peer_gate(std::string token, const TlsFiles& tls) {
  return std::make_unique<ThreadedGate>(std::move(token), tls);
}

}  // namespace embank
