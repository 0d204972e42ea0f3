#include "net/shared_memory.h"

#include <fcntl.h>
#include <kj/debug.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <atomic>
#include <charconv>
#include <cstring>

#include "base/checksum.h"
#include "base/fork.h"
#include "core/kernels/hash.h"
#include "net/framing.h"
#include "net/not_inherited.h"
#include "net/socket.h"

namespace embank {
namespace {

// The layout of the memory is part of the protocol. Each counter has cache lines to itself.
struct Ring {
  // Small enough to stay in the cores' caches while a large message streams through.
  static constexpr std::size_t kBytes = std::size_t{1} << 20;

  struct End {
    alignas(128) std::atomic<std::uint64_t> position;  // The bytes that it has moved so far.
    alignas(128) std::atomic<std::uint32_t> wants_wakeup;
  };

  End writer;
  End reader;
  alignas(4096) std::array<std::byte, kBytes> bytes;
};

struct Rings {
  Ring to_node;
  Ring to_client;
};

// Progress is published this often, so that both ends copy at the same time.
constexpr std::size_t kStride = std::size_t{64} << 10;

class MemoryChannel final : public Channel {
 public:
  MemoryChannel(kj::AutoCloseFd socket, int memory, bool is_node)
      : socket_(kj::mv(socket)),
        rings_(map(memory)),
        in_(is_node ? rings_->to_node : rings_->to_client),
        out_(is_node ? rings_->to_client : rings_->to_node) {}

  ~MemoryChannel() override {
    // A forked child lacks the mapping, and may have something else at its address.
    if (generation_ == ForkGuard::generation()) munmap(rings_, sizeof(Rings));
  }

  std::size_t read(std::span<std::byte> into) override {
    std::size_t done = 0;
    while (done < into.size()) {
      const std::size_t waiting = distance(read_, in_.writer.position);
      has_ended_ = waiting == 0 && is_other_gone_;
      if (waiting == 0) break;
      const std::size_t count = next_stretch(read_, std::min(waiting, into.size() - done));
      std::memcpy(&into[done], &in_.bytes[read_ % Ring::kBytes], count);
      done += count;
      read_ += count;
      publish(read_, in_.reader, in_.writer);
    }
    return done;
  }

  std::size_t write(std::span<const iovec> pieces) override {
    check_intact();
    if (is_other_gone_) throw_disconnected("the other end has closed the connection");
    const std::uint64_t start = published_;
    std::uint64_t written = start;
    for (const iovec& piece : pieces) {
      std::span rest(static_cast<const std::byte*>(piece.iov_base), piece.iov_len);
      while (!rest.empty() && has_room(written)) {
        const std::size_t count = next_stretch(written, std::min(room_, rest.size()));
        std::memcpy(&out_.bytes[written % Ring::kBytes], rest.data(), count);
        rest = rest.subspan(count);
        room_ -= count;
        written += count;
        if (written - published_ >= kStride) publish_written(written);
      }
      if (!rest.empty()) break;
    }
    if (written != published_) publish_written(written);
    return written - start;
  }

  bool has_ended() const override { return has_ended_; }
  int socket() const override { return socket_; }
  bool is_in_memory() const override { return true; }

  short request_wakeup(Wants wants) override {
    if (wants.to_read) in_.reader.wants_wakeup = 1;
    if (wants.to_write) out_.writer.wants_wakeup = 1;
    return POLLIN;
  }

  void note_wakeup() override {
    // An end sends one byte for each request. If it sends more than this holds, it counts as gone.
    std::array<char, 4096> wakeups;
    for (std::size_t room = wakeups.size(); room > 0;) {
      const ssize_t count = recv(socket_, wakeups.data(), room, 0);
      if (count < 0 && errno == EAGAIN) return;
      room = count > 0 ? room - static_cast<std::size_t>(count) : 0;
    }
    is_other_gone_ = true;
  }

  LinkState state() const override {
    return {
        .arrived = in_.writer.position, .delivered = published_, .is_closed = was_closed(socket_)};
  }

 private:
  static Rings* map(int memory) {
    void* const mapped =
        mmap(nullptr, sizeof(Rings), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (mapped == MAP_FAILED) KJ_FAIL_SYSCALL("mmap", errno);
    madvise(mapped, sizeof(Rings), MADV_DONTFORK);
    return static_cast<Rings*>(mapped);
  }

  // The bytes between a ring's two positions, one of which the other end may have made up.
  std::size_t distance(std::uint64_t read, std::uint64_t written) {
    if (written - read > Ring::kBytes) {
      was_overwritten_ = true;
      shutdown(socket_, SHUT_RDWR);  // This ends what waits in the other direction too.
    }
    check_intact();
    return written - read;
  }

  // Both directions give this cause, since either may be the first to report its failure.
  void check_intact() const {
    if (was_overwritten_) refuse_message("the shared memory has been overwritten");
  }

  static std::size_t next_stretch(std::uint64_t position, std::size_t most) {
    return std::min({most, kStride, Ring::kBytes - position % Ring::kBytes});
  }

  // The reader's position is on another core, so it is fetched only when the known room is used up.
  bool has_room(std::uint64_t written) {
    if (room_ == 0) room_ = Ring::kBytes - distance(out_.reader.position, written);
    return room_ > 0;
  }

  void publish_written(std::uint64_t written) {
    published_.store(written, std::memory_order_relaxed);
    publish(written, out_.writer, out_.reader);
  }

  // The other end asks for a wakeup and then looks at the position, and this does the reverse. In
  // sequentially consistent order, one of the two sees what the other did.
  void publish(std::uint64_t position, Ring::End& own, Ring::End& other) {
    own.position = position;
    if (other.wants_wakeup == 0 || other.wants_wakeup.exchange(0) == 0) return;
    // If this fails, the other end has a wakeup pending already, or is gone.
    send(socket_, "", 1, MSG_NOSIGNAL);
  }

  kj::AutoCloseFd socket_;
  const unsigned generation_ = ForkGuard::generation();
  Rings* rings_;
  Ring& in_;
  Ring& out_;
  std::uint64_t read_ = 0;
  std::atomic<std::uint64_t> published_ = 0;
  std::size_t room_ = Ring::kBytes;
  bool is_other_gone_ = false;
  bool was_overwritten_ = false;
  bool has_ended_ = false;
};

constexpr std::string_view kNamePrefix = "embank-";

std::string socket_name(std::uint64_t number) {
  return std::string(kNamePrefix) + to_hex(number);
}

class AbstractName {
 public:
  explicit AbstractName(std::string_view name)
      : size_(offsetof(sockaddr_un, sun_path) + 1 +
              name.copy(&address_.sun_path[1], sizeof address_.sun_path - 1)) {}

  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t size() const { return size_; }

 private:
  sockaddr_un address_{.sun_family = AF_UNIX};
  socklen_t size_;
};

// One byte that carries a descriptor.
struct DescriptorMessage {
  char byte = 0;
  iovec piece{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &piece,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

kj::AutoCloseFd unix_socket() {
  int made = -1;
  KJ_SYSCALL(made = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  return kj::AutoCloseFd(made);
}

bool await_memory(int socket, const Deadline& deadline) {
  const NotInherited own(socket);
  const ForkGuard::Lift lift;
  return await_event(socket, POLLIN, deadline);
}

kj::AutoCloseFd receive_descriptor(int socket) {
  DescriptorMessage message;
  KJ_SYSCALL(recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC));
  const cmsghdr* const control = CMSG_FIRSTHDR(&message.header);
  int descriptor = -1;
  if (control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&descriptor, CMSG_DATA(control), sizeof descriptor);
  }
  return kj::AutoCloseFd(descriptor);
}

}  // namespace

const std::size_t kSharedBytes = sizeof(Rings);

LocalListener listen_locally() {
  LocalListener listener{unix_socket(), socket_name(random_bits())};
  // Closing a descriptor that a client has sent can block. Linux has SO_PASSRIGHTS since 6.16.
  constexpr int kPassRights = 83;
  const int off = 0;
  setsockopt(listener.socket, SOL_SOCKET, kPassRights, &off, sizeof off);
  const AbstractName name(listener.name);
  KJ_SYSCALL(bind(listener.socket, name.address(), name.size()));
  KJ_SYSCALL(listen(listener.socket, SOMAXCONN));
  return listener;
}

std::uint64_t claimed_connection(int socket) {
  sockaddr_un other{};
  socklen_t size = sizeof other;
  getpeername(socket, reinterpret_cast<sockaddr*>(&other), &size);
  const std::string_view name(&other.sun_path[1], sizeof other.sun_path - 1);
  std::uint64_t connection = 0;
  if (name.starts_with(kNamePrefix)) {
    std::from_chars(name.data() + kNamePrefix.size(), name.data() + name.size(), connection, 16);
  }
  return connection;
}

kj::Own<Channel> offer_shared_memory(kj::AutoCloseFd socket) {
  int made = -1;
  KJ_SYSCALL(made = memfd_create("embank", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const kj::AutoCloseFd memory(made);
  KJ_SYSCALL(ftruncate(memory, sizeof(Rings)));
  KJ_SYSCALL(fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL));
  auto channel = kj::heap<MemoryChannel>(kj::mv(socket), memory, true);

  DescriptorMessage message;
  cmsghdr* const control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_len = CMSG_LEN(sizeof made);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(control), &made, sizeof made);
  KJ_SYSCALL(sendmsg(channel->socket(), &message.header, MSG_NOSIGNAL));
  return channel;
}

kj::Own<Channel> join_shared_memory(const std::string& name, std::uint64_t connection,
                                    const Deadline& deadline) {
  try {
    kj::AutoCloseFd socket = unix_socket();
    const AbstractName own(socket_name(connection));
    KJ_SYSCALL(bind(socket, own.address(), own.size()));
    const AbstractName node(name);
    KJ_SYSCALL(connect(socket, node.address(), node.size()));
    if (!await_memory(socket, deadline)) return {};
    const kj::AutoCloseFd memory = receive_descriptor(socket);
    struct stat found {};
    if (fstat(memory.get(), &found) != 0 || found.st_size != sizeof(Rings)) return {};
    return kj::heap<MemoryChannel>(kj::mv(socket), memory, false);
  } catch (const kj::Exception&) {
    return {};
  }
}

}  // namespace embank
