#include "net/channel_stream.h"

#include <fcntl.h>
#include <kj/debug.h>
#include <poll.h>
#include <sys/socket.h>

#include "net/listening.h"

namespace embank {
namespace {

// About a tenth of a millisecond of copying.
constexpr std::size_t kTurnBytes = std::size_t{512} << 10;

using FdObserver = kj::UnixEventPort::FdObserver;

// Once its promise has been dropped, the buffers of a read or a write may be gone.
template <class T>
bool is_awaited(kj::Own<kj::PromiseFulfiller<T>>& fulfiller) {
  return fulfiller.get() != nullptr && fulfiller->isWaiting();
}

template <class T, class Attempt>
void try_again(kj::Own<kj::PromiseFulfiller<T>>& fulfiller, Attempt attempt) {
  if (is_awaited(fulfiller)) fulfiller->rejectIfThrows(attempt);
}

}  // namespace

template <class Event, class Then>
void ChannelStream::start(Watch& watch, Event event, Then then) {
  if (watch.is_on) return;
  auto on_event = [this, &watch, then] {
    watch.is_on = false;
    then();
    look();
    wait();
  };
  watch.previous = kj::mv(watch.promise);
  watch.promise = event().then(kj::mv(on_event)).eagerlyEvaluate(nullptr);
  watch.is_on = true;
}

ChannelStream::ChannelStream(kj::UnixEventPort& port, PollingPort* polling,
                             kj::Own<Channel> channel)
    : channel_(kj::mv(channel)),
      polling_(polling),
      observer_(
          port, channel_->socket(),
          channel_->is_in_memory() ? FdObserver::OBSERVE_READ : FdObserver::OBSERVE_READ_WRITE),
      timer_(port.getTimer()) {
  // Only events that are waited for are seen, and this channel's socket is read only after one.
  if (channel_->is_in_memory()) await_readable();
}

ChannelStream::~ChannelStream() noexcept(false) {
  if (polling_ != nullptr) polling_->remove(*this);
}

kj::Promise<void> ChannelStream::opened() {
  return tryRead(nullptr, 0, 0).ignoreResult();
}

kj::Promise<std::size_t> ChannelStream::tryRead(void* buffer, std::size_t least, std::size_t most) {
  buffer_ = {static_cast<std::byte*>(buffer), most};
  least_ = least;
  filled_ = 0;
  return kj::evalNow([this]() -> kj::Promise<std::size_t> {
    if (go_on_reading()) return filled_;
    auto pair = kj::newPromiseAndFulfiller<std::size_t>();
    reader_ = kj::mv(pair.fulfiller);
    wait();
    return kj::mv(pair.promise);
  });
}

kj::Promise<void> ChannelStream::write(const void* buffer, std::size_t size) {
  const kj::ArrayPtr<const kj::byte> piece(static_cast<const kj::byte*>(buffer), size);
  return write({&piece, 1});
}

kj::Promise<void> ChannelStream::write(kj::ArrayPtr<const kj::ArrayPtr<const kj::byte>> pieces) {
  unwritten_.clear();
  for (const auto& piece : pieces) unwritten_.add(piece.begin(), piece.size());
  return kj::evalNow([this]() -> kj::Promise<void> {
    if (go_on_writing()) return kj::READY_NOW;
    auto pair = kj::newPromiseAndFulfiller<void>();
    writer_ = kj::mv(pair.fulfiller);
    wait();
    return kj::mv(pair.promise);
  });
}

void ChannelStream::shutdownWrite() {
  shutdown(channel_->socket(), SHUT_WR);
}

bool ChannelStream::go_on_reading() {
  if (!channel_->open()) return false;
  while (filled_ < least_) {
    if (!has_turn()) return false;
    const std::size_t most = std::min(buffer_.size() - filled_, kTurnBytes);
    const std::size_t count = channel_->read(buffer_.subspan(filled_, most));
    if (count == 0) return channel_->has_ended();
    filled_ += count;
    note_traffic(count);
  }
  return true;
}

bool ChannelStream::go_on_writing() {
  while (!unwritten_.empty()) {
    const std::size_t count = has_turn() ? unwritten_.write_to(*channel_, kTurnBytes) : 0;
    if (count == 0) return false;
    note_traffic(count);
  }
  return channel_->flush();
}

bool ChannelStream::has_turn() {
  if (turn_bytes_ < kTurnBytes) return true;
  start(
      next_turn_, [this] { return after_other_sockets(timer_); }, [this] { turn_bytes_ = 0; });
  return false;
}

void ChannelStream::note_traffic(std::size_t bytes) {
  turn_bytes_ += bytes;
  if (polling_ != nullptr) polling_->note_traffic();
}

Wants ChannelStream::wants() {
  return {is_awaited(reader_), is_awaited(writer_)};
}

void ChannelStream::wait() {
  if (!channel_->is_in_memory()) return watch_socket();
  polling_ != nullptr ? polling_->add(*this) : request_wakeup();
}

void ChannelStream::watch_socket() {
  const short events = channel_->request_wakeup(wants());
  if ((events & POLLIN) != 0) await_readable();
  if ((events & POLLOUT) != 0)
    start(
        writable_, [this] { return observer_.whenBecomesWritable(); }, [] {});
}

void ChannelStream::await_readable() {
  const auto then = [this] {
    channel_->note_wakeup();
    if (channel_->is_in_memory()) await_readable();
  };
  start(
      readable_, [this] { return observer_.whenBecomesReadable(); }, then);
}

void ChannelStream::look() {
  try_again(writer_, [this] {
    if (go_on_writing()) writer_->fulfill();
  });
  try_again(reader_, [this] {
    if (go_on_reading()) reader_->fulfill(kj::cp(filled_));
  });
}

void ChannelStream::request_wakeup() {
  // Bytes that move meanwhile use a request up, but then its wakeup is on the way.
  watch_socket();
  look();
}

kj::AutoCloseFd socket_of(kj::Own<kj::AsyncIoStream> stream) {
  int copy = -1;
  KJ_SYSCALL(copy = fcntl(stream->getFd().orDefault(-1), F_DUPFD_CLOEXEC, 0));
  return kj::AutoCloseFd(copy);
}

}  // namespace embank
