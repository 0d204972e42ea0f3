// The bytes of a connection, whether they go through a socket, TLS or shared memory. Nothing here
// blocks: a client waits for its channels with poll(), and a node through its event loop.
#pragma once

#include <kj/io.h>
#include <sys/uio.h>

#include <chrono>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace embank {

// What a channel's user is waiting to do.
struct Wants {
  bool to_read = false;
  bool to_write = false;
};

// How the other end is doing. Only changes of the two counts have a meaning.
struct LinkState {
  std::uint64_t arrived = 0;            // Grows with each byte that arrives, read or not.
  std::uint64_t delivered = 0;          // Grows as the other end takes what was written.
  std::chrono::milliseconds silence{};  // Since the other host last sent anything.
  // The same, if it owes an acknowledgement that is overdue. Otherwise zero.
  std::chrono::milliseconds unacknowledged{};
  bool is_closed = false;
};

// For one thread at a time, except for state(). Failures are thrown as kj::Exception.
class Channel {
 public:
  virtual ~Channel() noexcept(false) = default;

  // These give how many bytes they moved. After 0, wait, unless has_ended().
  virtual std::size_t read(std::span<std::byte> into) = 0;
  virtual std::size_t write(std::span<const iovec> pieces) = 0;
  // Whether all that write() took has gone out. If not, wait to write, and ask again.
  virtual bool flush() { return true; }
  // Whether the channel is ready for bytes. If not, wait to read, and ask again.
  virtual bool open() { return true; }

  // Whether the other end has closed it, and read() has given all that came before.
  virtual bool has_ended() const = 0;

  // A wait is one for this socket.
  virtual int socket() const = 0;
  // Call it before such a wait, and then try once more. Gives the events of poll() to wait for.
  virtual short request_wakeup(Wants wants) = 0;
  // Call it when the socket has woken the waiter.
  virtual void note_wakeup() {}
  // If so, trying costs no system call, and a wakeup costs the other end one. So poll it first.
  virtual bool is_in_memory() const { return false; }

  virtual LinkState state() const = 0;
};

// The socket must be connected and non-blocking.
kj::Own<Channel> socket_channel(kj::AutoCloseFd socket);

// Whether the other end has closed a socket, even if there is still something to read.
bool was_closed(int socket);

[[noreturn]] void throw_disconnected(std::string_view why);

// Bytes that wait to be written. It refers to them, so they must live until it is empty.
class WriteQueue {
 public:
  void add(const void* bytes, std::size_t size);
  // Writes what the channel takes, up to `most` bytes, and gives how many that were.
  std::size_t write_to(Channel& channel, std::size_t most = ~std::size_t{0});
  bool empty() const { return pieces_.empty(); }
  std::size_t bytes() const;
  void clear();

 private:
  std::vector<iovec> pieces_;
  std::size_t first_ = 0;  // The pieces before it have been written.
};

}  // namespace embank
