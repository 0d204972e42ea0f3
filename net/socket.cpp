#include "net/socket.h"

#include <kj/debug.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <poll.h>

#include <array>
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
  if (!await_event(socket, POLLOUT, deadline)) return ETIMEDOUT;
  int problem = 0;
  socklen_t size = sizeof problem;
  return getsockopt(socket, SOL_SOCKET, SO_ERROR, &problem, &size) == 0 ? problem : errno;
}

// `get` is getsockname or getpeername. The host is empty if it is no IP address.
Address end_of(int socket, decltype(&getsockname) get) {
  sockaddr_storage storage{};
  auto* const ip = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  if (get(socket, ip, &size) != 0 ||
      getnameinfo(ip, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    return {};
  }
  // A socket that listens on IPv6 sees an IPv4 client under this prefix.
  constexpr std::string_view kMapped = "::ffff:";
  std::string_view text = host.data();
  if (text.starts_with(kMapped) && text.find('.') != text.npos) text.remove_prefix(kMapped.size());
  // An IPv6 address has its port at the same offset.
  return {std::string(text), ntohs(reinterpret_cast<sockaddr_in*>(ip)->sin_port)};
}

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
  constexpr std::string_view kPlainest = "reno";  // Every kernel has it, and lets anyone choose it.
  if (end_of(socket, getpeername).is_loopback())
    setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, kPlainest.data(), kPlainest.size());
}

bool await_event(int socket, short events, const Deadline& deadline) {
  pollfd awaited{socket, events};
  const auto slice = [&] {
    return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(deadline.slice()).count());
  };
  while (poll(&awaited, 1, slice()) <= 0) {
    if (deadline.passed()) return false;
    deadline.check_interrupt();
  }
  return true;
}

bool stays_on_host(int socket) {
  const Address other = end_of(socket, getpeername);
  return other.is_loopback() || other.host == end_of(socket, getsockname).host;
}

std::string own_address_of(int socket) {
  return end_of(socket, getsockname).to_string();
}

std::string remote_address(int socket) {
  const Address other = end_of(socket, getpeername);
  return other.host.empty() ? "an unknown address" : other.to_string();
}

}  // namespace embank
