#pragma once

#include <capnp/serialize-async.h>

#include <deque>

#include "net/framing.h"

namespace embank {

// Messages over a stream, for the library's RPC system. See framing.h.
class PooledMessageStream final : public capnp::MessageStream {
 public:
  // A message up to this size needs no room from the gate.
  static constexpr std::size_t kAheadBytes = ReadAhead::kBytes;

  // Decides what a node reads, and when. What it throws ends the connection.
  class Gate {
   public:
    virtual ~Gate() noexcept(false) = default;
    // A promise delays the next read. Once it resolves, this is asked again.
    virtual kj::Maybe<kj::Promise<void>> before_message() = 0;
    // How large a buffer to read a message of that size into, once `received` of it are here. It
    // must be more than that.
    virtual kj::Promise<std::size_t> room_for(std::size_t bytes, std::size_t received) = 0;
    virtual void after_message(capnp::MessageReader& message, std::size_t bytes) = 0;
    virtual void after_write(std::size_t bytes) = 0;
    virtual void after_failure(const kj::Exception& failure) = 0;
  };

  explicit PooledMessageStream(kj::AsyncIoStream& stream, Gate* gate = nullptr)
      : stream_(stream), gate_(gate) {}

  const MessageBuffers& buffers() const { return *buffers_; }

  // Resolves once that many more messages have been written.
  kj::Promise<void> when_written(std::size_t messages);

  // Includes the bytes of a message that has not all arrived.
  std::uint64_t bytes_read() const { return bytes_read_; }

  using MaybeMessage = kj::Maybe<capnp::MessageReaderAndFds>;
  using Segments = kj::ArrayPtr<const kj::ArrayPtr<const capnp::word>>;
  kj::Promise<MaybeMessage> tryReadMessage(kj::ArrayPtr<kj::AutoCloseFd> fds,
                                           capnp::ReaderOptions options,
                                           kj::ArrayPtr<capnp::word> scratch) override;
  kj::Promise<void> writeMessage(kj::ArrayPtr<const int> fds, Segments segments) override;
  kj::Promise<void> writeMessages(kj::ArrayPtr<Segments> messages) override;
  kj::Maybe<int> getSendBufferSize() override { return nullptr; }
  kj::Promise<void> end() override;

 private:
  kj::Promise<MaybeMessage> read_message();
  kj::Promise<MaybeMessage> read_body(std::size_t bytes);
  kj::Promise<MaybeMessage> read_rest(Array<std::byte> buffer, std::size_t received,
                                      std::size_t bytes);
  MaybeMessage message_in(const Array<std::byte>& buffer);

  kj::AsyncIoStream& stream_;
  Gate* gate_;
  std::uint64_t bytes_read_ = 0;
  ReadAhead ahead_;
  std::shared_ptr<MessageBuffers> buffers_ = std::make_shared<MessageBuffers>();
  std::size_t written_ = 0;
  std::deque<std::pair<std::size_t, kj::Own<kj::PromiseFulfiller<void>>>> write_watchers_;
};

}  // namespace embank
