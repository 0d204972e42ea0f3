#include "net/message_stream.h"

#include <utility>

namespace embank {

constexpr std::size_t kLeastRead = std::size_t{64} << 10;

using MaybeMessage = PooledMessageStream::MaybeMessage;

kj::Promise<MaybeMessage> PooledMessageStream::tryReadMessage(kj::ArrayPtr<kj::AutoCloseFd>,
                                                              capnp::ReaderOptions,
                                                              kj::ArrayPtr<capnp::word>) {
  if (gate_ == nullptr) return read_message();
  return kj::evalNow([this] { return read_message(); })
      .catch_([this](kj::Exception&& failure) -> MaybeMessage {
        gate_->after_failure(failure);
        kj::throwFatalException(kj::mv(failure));
      });
}

kj::Promise<MaybeMessage> PooledMessageStream::read_message() {
  if (gate_ != nullptr) {
    KJ_IF_MAYBE (closed, gate_->before_message()) {
      return closed->then([this] { return read_message(); });
    }
  }
  const std::size_t bytes = ahead_.expected_bytes();
  if (bytes > kAheadBytes || (bytes > 0 && bytes <= ahead_.size())) return read_body(bytes);
  const std::span<std::byte> room = ahead_.room();
  return stream_.tryRead(room.data(), 1, room.size())
      .then([this](std::size_t count) -> kj::Promise<MaybeMessage> {
        if (count == 0) return MaybeMessage(nullptr);
        ahead_.grow(count);
        bytes_read_ += count;
        return read_message();
      });
}

kj::Promise<MaybeMessage> PooledMessageStream::read_body(std::size_t bytes) {
  const auto buffer = Array<std::byte>::uninitialized(std::min(bytes, ahead_.size()));
  return read_rest(buffer, ahead_.move_to(buffer), bytes);
}

kj::Promise<MaybeMessage> PooledMessageStream::read_rest(Array<std::byte> buffer,
                                                         std::size_t received, std::size_t bytes) {
  if (received == bytes) return message_in(buffer);
  if (received == buffer.size()) {
    kj::Promise<std::size_t> room = gate_ != nullptr ? gate_->room_for(bytes, received) : bytes;
    return room.then([this, full = std::move(buffer), bytes](std::size_t size) mutable {
      const Array<std::byte> start = std::exchange(full, {});
      const auto larger = Array<std::byte>::uninitialized(size);
      std::ranges::copy(start, larger.data());
      return read_rest(larger, start.size(), bytes);
    });
  }
  // Reads in steps, so that a slow sender can be told from one that has stopped.
  const std::size_t room = buffer.size() - received;
  return stream_.read(buffer.data() + received, std::min(room, kLeastRead), room)
      .then([this, buffer, received, bytes](std::size_t count) mutable {
        bytes_read_ += count;
        return read_rest(std::exchange(buffer, {}), received + count, bytes);
      });
}

MaybeMessage PooledMessageStream::message_in(const Array<std::byte>& buffer) {
  auto reader = kj::heap<ReceivedMessage>(buffer, buffers_);
  if (gate_ != nullptr) gate_->after_message(*reader, buffer.size());
  return capnp::MessageReaderAndFds{kj::mv(reader), nullptr};
}

kj::Promise<void> PooledMessageStream::writeMessage(kj::ArrayPtr<const int>, Segments segments) {
  return writeMessages({&segments, 1});
}

kj::Promise<void> PooledMessageStream::writeMessages(kj::ArrayPtr<Segments> messages) {
  std::size_t words = 0;
  for (const auto& segments : messages) words += capnp::computeSerializedSizeInWords(segments);
  kj::Promise<void> write = capnp::writeMessages(stream_, messages);
  return write.then(
      [this, count = messages.size(), words] {
        if (gate_ != nullptr) gate_->after_write(words * sizeof(capnp::word));
        written_ += count;
        while (!write_watchers_.empty() && write_watchers_.front().first <= written_) {
          write_watchers_.front().second->fulfill();
          write_watchers_.pop_front();
        }
      },
      [this](kj::Exception&& failure) {
        if (gate_ != nullptr) gate_->after_failure(failure);
        // No later message is written either.
        for (auto& watcher : write_watchers_) watcher.second->reject(kj::cp(failure));
        write_watchers_.clear();
        kj::throwFatalException(kj::mv(failure));
      });
}

kj::Promise<void> PooledMessageStream::when_written(std::size_t messages) {
  if (messages == 0) return kj::READY_NOW;
  auto watcher = kj::newPromiseAndFulfiller<void>();
  write_watchers_.emplace_back(written_ + messages, kj::mv(watcher.fulfiller));
  return kj::mv(watcher.promise);
}

kj::Promise<void> PooledMessageStream::end() {
  stream_.shutdownWrite();
  return kj::READY_NOW;
}

}  // namespace embank
