#pragma once

#include <kj/async-io.h>

#include "net/channel.h"
#include "net/polling_port.h"

namespace embank {

// A channel as a stream of KJ's, for an event loop. One read and one write may wait at a time. A
// large message moves in turns, between which the loop serves its other streams.
class ChannelStream final : public kj::AsyncIoStream, private PollingPort::Polled {
 public:
  ChannelStream(PollingPort& port, kj::Own<Channel> channel)
      : ChannelStream(port, &port, kj::mv(channel)) {}
  // For a loop that never polls.
  ChannelStream(kj::UnixEventPort& port, kj::Own<Channel> channel)
      : ChannelStream(port, nullptr, kj::mv(channel)) {}
  ~ChannelStream() noexcept(false);

  const Channel& channel() const { return *channel_; }

  // Resolves when TLS, if the channel has it, has shaken hands. It counts as a read.
  kj::Promise<void> opened();

  kj::Promise<std::size_t> tryRead(void* buffer, std::size_t least, std::size_t most) override;
  kj::Promise<void> write(const void* buffer, std::size_t size) override;
  kj::Promise<void> write(kj::ArrayPtr<const kj::ArrayPtr<const kj::byte>> pieces) override;
  kj::Promise<void> whenWriteDisconnected() override { return observer_.whenWriteDisconnected(); }
  void shutdownWrite() override;
  kj::Maybe<int> getFd() const override { return channel_->socket(); }

 private:
  // Waits for one event, and then tries again what is pending.
  struct Watch {
    bool is_on = false;
    kj::Promise<void> promise = nullptr;
    kj::Promise<void> previous = nullptr;  // A promise must not be dropped while it runs.
  };

  ChannelStream(kj::UnixEventPort& port, PollingPort* polling, kj::Own<Channel> channel);

  bool go_on_reading();
  bool go_on_writing();
  bool has_turn();
  void note_traffic(std::size_t bytes);
  Wants wants();
  void wait();
  void watch_socket();
  void await_readable();
  template <class Event, class Then>
  void start(Watch& watch, Event event, Then then);
  void look() override;
  void request_wakeup() override;

  kj::Own<Channel> channel_;
  PollingPort* polling_;
  kj::UnixEventPort::FdObserver observer_;
  kj::Timer& timer_;
  std::size_t turn_bytes_ = 0;  // What it has moved since it last gave way.
  std::span<std::byte> buffer_;
  std::size_t least_ = 0;
  std::size_t filled_ = 0;
  WriteQueue unwritten_;
  kj::Own<kj::PromiseFulfiller<std::size_t>> reader_;
  kj::Own<kj::PromiseFulfiller<void>> writer_;
  Watch readable_;
  Watch writable_;
  Watch next_turn_;
};

// Takes the socket out of a stream.
kj::AutoCloseFd socket_of(kj::Own<kj::AsyncIoStream> stream);

}  // namespace embank
