#include "net/message_stream.h"

#include <capnp/rpc.capnp.h>
#include <capnp/serialize.h>
#include <kj/debug.h>

#include <array>
#include <cstring>
#include <utility>

namespace embank {
namespace {

constexpr std::size_t kWord = sizeof(capnp::word);
constexpr std::size_t kLeastRead = std::size_t{64} << 10;
constexpr std::uint32_t kMaxSegments = 512;

using MaybeMessage = kj::Maybe<capnp::MessageReaderAndFds>;

}  // namespace

void refuse_message(const char* why) {
  kj::throwFatalException({kj::Exception::Type::FAILED, __FILE__, __LINE__, kj::heapString(why)});
}

capnp::ReaderOptions reader_options() {
  // Each call of a getter counts against the limit, and some fields are fetched twice.
  return {.traversalLimitInWords = 2 * kMaxMessageBytes / kWord, .nestingLimit = 32};
}

class PooledMessageStream::Reader final : public capnp::FlatArrayMessageReader {
 public:
  Reader(const Array<std::byte>& buffer, std::shared_ptr<MessageBuffers> buffers,
         capnp::ReaderOptions options)
      : FlatArrayMessageReader(
            {reinterpret_cast<const capnp::word*>(buffer.data()), buffer.size() / kWord}, options),
        buffers_(std::move(buffers)),
        entry_(buffers_->emplace(buffer.data(), buffer).first) {}
  ~Reader() noexcept(false) override { buffers_->erase(entry_); }

 private:
  std::shared_ptr<MessageBuffers> buffers_;
  MessageBuffers::iterator entry_;
};

PooledMessageStream::PooledMessageStream(kj::AsyncIoStream& stream, Gate* gate)
    : stream_(stream), gate_(gate), ahead_(kj::heapArray<capnp::word>(kAheadBytes / kWord)) {}

// The size of the next message, or 0 if its segment table has not all arrived.
std::size_t PooledMessageStream::expected_bytes() const {
  if (ahead_bytes_ < kWord) return 0;
  std::uint32_t last_segment = 0;
  std::memcpy(&last_segment, ahead_.begin(), sizeof last_segment);
  if (last_segment >= kMaxSegments) refuse_message("a message may have at most 512 segments");
  if (ahead_bytes_ < (last_segment + 3) / 2 * kWord) return 0;
  const std::size_t bytes =
      capnp::expectedSizeInWordsFromPrefix(kj::arrayPtr(ahead_.begin(), ahead_bytes_ / kWord)) *
      kWord;
  if (bytes > kMaxMessageBytes) refuse_message("a message may have at most 64 MiB");
  return bytes;
}

kj::Promise<MaybeMessage> PooledMessageStream::tryReadMessage(kj::ArrayPtr<kj::AutoCloseFd>,
                                                              capnp::ReaderOptions options,
                                                              kj::ArrayPtr<capnp::word>) {
  options_ = options;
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
  const std::size_t bytes = expected_bytes();
  if (bytes > kAheadBytes || (bytes > 0 && bytes <= ahead_bytes_)) return read_body(bytes);
  auto room = ahead_.asBytes().slice(ahead_bytes_, kAheadBytes);
  return stream_.tryRead(room.begin(), 1, room.size())
      .then([this](std::size_t count) -> kj::Promise<MaybeMessage> {
        if (count == 0) return MaybeMessage(nullptr);
        ahead_bytes_ += count;
        bytes_read_ += count;
        return read_message();
      });
}

kj::Promise<MaybeMessage> PooledMessageStream::read_body(std::size_t bytes) {
  const std::size_t here = std::min(bytes, ahead_bytes_);
  const auto buffer = Array<std::byte>::uninitialized(here);
  std::memcpy(buffer.data(), ahead_.begin(), here);
  ahead_bytes_ -= here;
  std::memmove(ahead_.asBytes().begin(), ahead_.asBytes().begin() + here, ahead_bytes_);
  return read_rest(buffer, here, bytes);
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
  auto reader = kj::heap<Reader>(buffer, buffers_, options_);
  if (gate_ != nullptr) gate_->after_message(*reader, buffer.size());
  return capnp::MessageReaderAndFds{kj::mv(reader), nullptr};
}

// A client's `finish` for one call goes out with its next message, which spares a packet.
bool PooledMessageStream::hold_back(Segments segments) {
  if (gate_ != nullptr || held_finish_ != nullptr || segments.size() != 1) return false;
  capnp::SegmentArrayMessageReader message(segments);
  if (!message.getRoot<capnp::rpc::Message>().isFinish()) return false;
  held_finish_ = kj::heapArray<capnp::word>(segments[0].size());
  std::ranges::copy(segments[0].asBytes(), held_finish_.asBytes().begin());
  return true;
}

kj::Promise<void> PooledMessageStream::writeMessage(kj::ArrayPtr<const int>, Segments segments) {
  if (hold_back(segments)) return kj::READY_NOW;
  if (held_finish_ == nullptr) return writeMessages({&segments, 1});
  kj::Array<capnp::word> finish = kj::mv(held_finish_);
  const kj::ArrayPtr<const capnp::word> only_segment = finish;
  std::array both{Segments(&only_segment, 1), segments};
  return writeMessages({both.data(), both.size()}).attach(kj::mv(finish));
}

kj::Promise<void> PooledMessageStream::writeMessages(kj::ArrayPtr<Segments> messages) {
  std::size_t words = 0;
  for (const auto& segments : messages) words += capnp::computeSerializedSizeInWords(segments);
  kj::Promise<void> write = capnp::writeMessages(stream_, messages);
  return write.then(
      [this, count = messages.size(), words] {
        if (gate_ != nullptr) gate_->after_write(words * kWord);
        written_ += count;
        while (!write_watchers_.empty() && write_watchers_.front().first <= written_) {
          write_watchers_.front().second->fulfill();
          write_watchers_.pop_front();
        }
      },
      [this](kj::Exception&& failure) {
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
