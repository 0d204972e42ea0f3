#include "net/socket.h"

#include <kj/debug.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <climits>
#include <cstring>
#include <future>
#include <system_error>
#include <thread>

#include "base/fork.h"
#include "base/text.h"
#include "net/hedging.h"

namespace embank {
namespace {

NoAnswer unreachable(const Address& address, const std::string& why) {
  return {ErrorKind::unavailable, concat("cannot reach node ", address.to_string(), ": ", why),
          false};
}

// With AI_NUMERICHOST, gives nothing if the host is a name.
std::vector<Endpoint> look_up(const Address& address, int flags) {
  const ForkGuard guard;
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int problem =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (problem != 0 && flags == AI_NUMERICHOST) return {};
  if (problem != 0) throw unreachable(address, gai_strerror(problem));
  KJ_DEFER(freeaddrinfo(found));
  std::vector<Endpoint> endpoints;
  for (const addrinfo* next = found; next != nullptr; next = next->ai_next) {
    Endpoint& endpoint = endpoints.emplace_back(Endpoint{address, {}, next->ai_addrlen});
    std::memcpy(&endpoint.ip, next->ai_addr, next->ai_addrlen);
  }
  return endpoints;
}

// Returns an errno value.
int finish_connecting(int socket, const Deadline& deadline) {
  pollfd writable{.fd = socket, .events = POLLOUT};
  const auto slice = [&] {
    return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(deadline.slice()).count());
  };
  while (poll(&writable, 1, slice()) <= 0) {
    if (deadline.passed()) return ETIMEDOUT;
    deadline.check_interrupt();
  }
  int problem = 0;
  socklen_t size = sizeof problem;
  return getsockopt(socket, SOL_SOCKET, SO_ERROR, &problem, &size) == 0 ? problem : errno;
}

// For a call on a non-blocking socket, which never sleeps and so is never interrupted.
ssize_t checked(ssize_t result) {
  if (result >= 0 || errno == EAGAIN) return result;
  const std::string cause = std::generic_category().message(errno);
  kj::throwFatalException(
      {kj::Exception::Type::DISCONNECTED, __FILE__, __LINE__, kj::heapString(cause.c_str())});
}

class SocketStream final : public kj::AsyncIoStream {
 public:
  SocketStream(kj::UnixEventPort& port, int socket, ByteCounts& counts)
      : socket_(socket),
        counts_(counts),
        observer_(port, socket, kj::UnixEventPort::FdObserver::OBSERVE_READ_WRITE) {}

  kj::Promise<std::size_t> tryRead(void* buffer, std::size_t least, std::size_t most) override {
    return read_from(static_cast<kj::byte*>(buffer), 0, least, most);
  }

  kj::Promise<void> write(const void* buffer, std::size_t size) override {
    const kj::ArrayPtr<const kj::byte> piece(static_cast<const kj::byte*>(buffer), size);
    return write({&piece, 1});
  }

  kj::Promise<void> write(kj::ArrayPtr<const kj::ArrayPtr<const kj::byte>> pieces) override {
    unsent_.clear();
    for (const auto& piece : pieces) {
      unsent_.push_back({const_cast<kj::byte*>(piece.begin()), piece.size()});
    }
    return write_from(0);
  }

  kj::Promise<void> whenWriteDisconnected() override { return observer_.whenWriteDisconnected(); }
  void shutdownWrite() override { shutdown(socket_, SHUT_WR); }

 private:
  kj::Promise<std::size_t> read_from(kj::byte* buffer, std::size_t done, std::size_t least,
                                     std::size_t most) {
    while (done < least) {
      const ssize_t count = checked(recv(socket_, buffer + done, most - done, 0));
      if (count == 0) break;
      if (count < 0) {
        return observer_.whenBecomesReadable().then(
            [=, this] { return read_from(buffer, done, least, most); });
      }
      done += static_cast<std::size_t>(count);
      counts_.received += static_cast<std::size_t>(count);
    }
    return done;
  }

  kj::Promise<void> write_from(std::size_t piece) {
    while (piece < unsent_.size()) {
      const msghdr message{.msg_iov = &unsent_[piece],
                           .msg_iovlen = std::min<std::size_t>(unsent_.size() - piece, IOV_MAX)};
      const ssize_t count = checked(sendmsg(socket_, &message, MSG_NOSIGNAL));
      if (count < 0) {
        return observer_.whenBecomesWritable().then([this, piece] { return write_from(piece); });
      }
      auto sent = static_cast<std::size_t>(count);
      counts_.sent += sent;
      while (piece < unsent_.size() && sent >= unsent_[piece].iov_len) {
        sent -= unsent_[piece++].iov_len;
      }
      if (sent > 0) {
        iovec& partial = unsent_[piece];
        partial = {static_cast<kj::byte*>(partial.iov_base) + sent, partial.iov_len - sent};
      }
    }
    return kj::READY_NOW;
  }

  int socket_;
  ByteCounts& counts_;
  kj::UnixEventPort::FdObserver observer_;
  std::vector<iovec> unsent_;
};

}  // namespace

std::vector<Endpoint> resolve(const Address& address, const Deadline& deadline) {
  if (auto numeric = look_up(address, AI_NUMERICHOST); !numeric.empty()) return numeric;
  // getaddrinfo has no timeout, so it gets a thread that can be left behind.
  std::packaged_task<std::vector<Endpoint>()> task([address] { return look_up(address, 0); });
  std::future<std::vector<Endpoint>> result = task.get_future();
  std::thread(std::move(task)).detach();
  while (result.wait_for(deadline.slice()) != std::future_status::ready) {
    if (deadline.passed()) throw unreachable(address, "the name lookup did not finish");
    deadline.check_interrupt();
  }
  return result.get();
}

kj::AutoCloseFd connect_to(const Endpoint& endpoint, const Deadline& deadline) {
  const auto* const ip = reinterpret_cast<const sockaddr*>(&endpoint.ip);
  kj::AutoCloseFd fd(socket(ip->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  int problem = fd.get() >= 0 && connect(fd, ip, endpoint.ip_size) == 0 ? 0 : errno;
  if (problem == EINPROGRESS) problem = finish_connecting(fd, deadline);
  if (problem != 0) throw unreachable(endpoint.address, std::generic_category().message(problem));
  const int on = 1;
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  stop_pacing_on_loopback(fd);
  return fd;
}

kj::AutoCloseFd connect_to(const Address& address, const Deadline& deadline) {
  const std::vector<Endpoint> endpoints = resolve(address, deadline);
  return first_to_answer(
      endpoints.size(), deadline, kPatienceForEndpoint,
      [&](std::size_t i, const Deadline& own) { return connect_to(endpoints[i], own); });
}

void stop_pacing_on_loopback(int socket) {
  sockaddr_storage peer{};
  socklen_t size = sizeof peer;
  if (getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size) != 0) return;
  const in_addr& v4 = reinterpret_cast<const sockaddr_in&>(peer).sin_addr;
  const in6_addr& v6 = reinterpret_cast<const sockaddr_in6&>(peer).sin6_addr;
  const bool is_loopback = peer.ss_family == AF_INET
                               ? ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET
                               : IN6_IS_ADDR_LOOPBACK(&v6) || (IN6_IS_ADDR_V4MAPPED(&v6) &&
                                                               v6.s6_addr[12] == IN_LOOPBACKNET);
  constexpr std::string_view kPlainest = "reno";  // Every kernel has it, and lets anyone choose it.
  if (is_loopback)
    setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, kPlainest.data(), kPlainest.size());
}

kj::Own<kj::AsyncIoStream> socket_stream(kj::UnixEventPort& port, int socket, ByteCounts& counts) {
  return kj::heap<SocketStream>(port, socket, counts);
}

}  // namespace embank
