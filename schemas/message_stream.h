#pragma once

#include <capnp/serialize-async.h>

#include <deque>
#include <functional>
#include <map>

#include "embank/array.h"

namespace embank {

inline constexpr std::size_t kMaxMessageBytes = std::size_t{64} << 20;

capnp::ReaderOptions reader_options();

// Cap'n Proto's standard framing, read into pooled buffers that can outlive their message. Rows
// then go from the socket to a shard, or to the user, with no copy and no page faults.
class PooledMessageStream final : public capnp::MessageStream {
 public:
  explicit PooledMessageStream(kj::AsyncIoStream& stream);

  // The whole buffer of the live message that `inside` points into.
  const Array<std::byte>& buffer_of(const void* inside) const;

  // Resolves once that many more messages have been written.
  kj::Promise<void> when_written(std::size_t messages);

  // It is asked before each message is read, and again after any promise that it gives.
  using Gate = std::function<kj::Maybe<kj::Promise<void>>()>;
  void set_gate(Gate gate) { gate_ = std::move(gate); }

  kj::Promise<kj::Maybe<capnp::MessageReaderAndFds>> tryReadMessage(
      kj::ArrayPtr<kj::AutoCloseFd> fds, capnp::ReaderOptions options,
      kj::ArrayPtr<capnp::word> scratch) override;
  kj::Promise<void> writeMessage(
      kj::ArrayPtr<const int> fds,
      kj::ArrayPtr<const kj::ArrayPtr<const capnp::word>> segments) override;
  kj::Promise<void> writeMessages(
      kj::ArrayPtr<kj::ArrayPtr<const kj::ArrayPtr<const capnp::word>>> messages) override;
  kj::Maybe<int> getSendBufferSize() override { return nullptr; }
  kj::Promise<void> end() override;

 private:
  using Buffers = std::map<const void*, Array<std::byte>>;
  class Reader;

  std::size_t expected_bytes() const;
  kj::Promise<kj::Maybe<capnp::MessageReaderAndFds>> read_body(std::size_t bytes,
                                                               capnp::ReaderOptions options);
  kj::Promise<void> counting(kj::Promise<void> write, std::size_t messages);
  void count_written(std::size_t messages);

  kj::AsyncIoStream& stream_;
  Gate gate_;
  // Small messages are read ahead into this, several with one system call.
  kj::Array<capnp::word> ahead_;
  std::size_t ahead_bytes_ = 0;
  std::shared_ptr<Buffers> buffers_ = std::make_shared<Buffers>();
  std::size_t written_ = 0;
  std::deque<std::pair<std::size_t, kj::Own<kj::PromiseFulfiller<void>>>> write_watchers_;
};

}  // namespace embank
