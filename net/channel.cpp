#include "net/channel.h"

#include <kj/exception.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <system_error>

namespace embank {
namespace {

// For a call on a non-blocking socket, which never sleeps and so is never interrupted.
std::size_t bytes_moved(ssize_t result) {
  if (result < 0 && errno != EAGAIN) throw_disconnected(std::generic_category().message(errno));
  return static_cast<std::size_t>(std::max<ssize_t>(result, 0));
}

class SocketChannel final : public Channel {
 public:
  explicit SocketChannel(kj::AutoCloseFd socket) : socket_(kj::mv(socket)) {}

  std::size_t read(std::span<std::byte> into) override {
    const ssize_t result = recv(socket_, into.data(), into.size(), 0);
    has_ended_ = result == 0;
    const std::size_t count = bytes_moved(result);
    read_.store(read_.load(std::memory_order_relaxed) + count, std::memory_order_relaxed);
    return count;
  }

  std::size_t write(std::span<const iovec> pieces) override {
    const msghdr message{.msg_iov = const_cast<iovec*>(pieces.data()),
                         .msg_iovlen = std::min<std::size_t>(pieces.size(), IOV_MAX)};
    return bytes_moved(sendmsg(socket_, &message, MSG_NOSIGNAL));
  }

  bool has_ended() const override { return has_ended_; }
  int socket() const override { return socket_; }

  short request_wakeup(Wants wants) override {
    return static_cast<short>((wants.to_read ? POLLIN : 0) | (wants.to_write ? POLLOUT : 0));
  }

  LinkState state() const override {
    using std::chrono::milliseconds;
    // It stays all zeros on a system that does not tell, so our own count of bytes is added.
    tcp_info info{};
    socklen_t size = sizeof info;
    getsockopt(socket_, IPPROTO_TCP, TCP_INFO, &info, &size);
    constexpr std::uint8_t kEstablished = 1;
    return {.arrived = read_ + info.tcpi_bytes_received,
            .delivered = info.tcpi_bytes_acked,
            .silence = milliseconds(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv)),
            .unacknowledged = milliseconds(info.tcpi_retransmits > 0 ? info.tcpi_last_ack_recv : 0),
            .is_closed = info.tcpi_state > kEstablished};
  }

 private:
  kj::AutoCloseFd socket_;
  std::atomic<std::uint64_t> read_ = 0;
  bool has_ended_ = false;
};

}  // namespace

kj::Own<Channel> socket_channel(kj::AutoCloseFd socket) {
  return kj::heap<SocketChannel>(kj::mv(socket));
}

bool was_closed(int socket) {
  pollfd closed{.fd = socket, .events = POLLRDHUP};
  return poll(&closed, 1, 0) > 0;
}

void throw_disconnected(std::string_view why) {
  kj::throwFatalException({kj::Exception::Type::DISCONNECTED, __FILE__, __LINE__,
                           kj::heapString(why.data(), why.size())});
}

void WriteQueue::add(const void* bytes, std::size_t size) {
  if (size > 0) pieces_.push_back({const_cast<void*>(bytes), size});
}

std::size_t WriteQueue::write_to(Channel& channel, std::size_t most) {
  std::size_t total = 0;
  while (first_ < pieces_.size()) {
    if (total == most) return total;
    std::size_t last = first_;
    std::size_t room = most - total;
    while (last + 1 < pieces_.size() && pieces_[last].iov_len < room)
      room -= pieces_[last++].iov_len;
    const std::size_t whole = pieces_[last].iov_len;
    pieces_[last].iov_len = std::min(whole, room);
    std::size_t written = channel.write(std::span(pieces_).subspan(first_, last + 1 - first_));
    pieces_[last].iov_len = whole;
    if (written == 0) return total;
    total += written;
    while (first_ < pieces_.size() && written >= pieces_[first_].iov_len) {
      written -= pieces_[first_++].iov_len;
    }
    if (written == 0) continue;
    iovec& partial = pieces_[first_];
    partial = {static_cast<std::byte*>(partial.iov_base) + written, partial.iov_len - written};
  }
  clear();
  return total;
}

std::size_t WriteQueue::bytes() const {
  std::size_t total = 0;
  for (const iovec& piece : std::span(pieces_).subspan(first_)) total += piece.iov_len;
  return total;
}

void WriteQueue::clear() {
  pieces_.clear();
  first_ = 0;
}

}  // namespace embank
