#include "schemas/message_stream.h"

#include <capnp/serialize.h>
#include <kj/debug.h>

#include <cstring>

namespace embank {
namespace {

constexpr std::size_t kWord = sizeof(capnp::word);
constexpr std::size_t kAheadWords = 1024;  // More than the largest segment table.
constexpr std::uint32_t kMaxSegments = 512;

using MaybeMessage = kj::Maybe<capnp::MessageReaderAndFds>;

}  // namespace

capnp::ReaderOptions reader_options() {
  // Each call of a getter counts against the limit, and some fields are fetched twice.
  return {.traversalLimitInWords = 2 * kMaxMessageBytes / kWord};
}

class PooledMessageStream::Reader final : public capnp::FlatArrayMessageReader {
 public:
  Reader(const Array<std::byte>& buffer, std::shared_ptr<Buffers> buffers,
         capnp::ReaderOptions options)
      : FlatArrayMessageReader(
            {reinterpret_cast<const capnp::word*>(buffer.data()), buffer.size() / kWord}, options),
        buffers_(std::move(buffers)),
        entry_(buffers_->emplace(buffer.data(), buffer).first) {}
  ~Reader() noexcept(false) override { buffers_->erase(entry_); }

 private:
  std::shared_ptr<Buffers> buffers_;
  Buffers::iterator entry_;
};

PooledMessageStream::PooledMessageStream(kj::AsyncIoStream& stream)
    : stream_(stream), ahead_(kj::heapArray<capnp::word>(kAheadWords)) {}

const Array<std::byte>& PooledMessageStream::buffer_of(const void* inside) const {
  const auto after = buffers_->upper_bound(inside);
  const bool found = after != buffers_->begin() &&
                     static_cast<const std::byte*>(inside) < std::prev(after)->second.end();
  KJ_ASSERT(found);
  return std::prev(after)->second;
}

// The size of the next message, or 0 if its segment table has not all arrived.
std::size_t PooledMessageStream::expected_bytes() const {
  if (ahead_bytes_ < kWord) return 0;
  std::uint32_t last_segment = 0;
  std::memcpy(&last_segment, ahead_.begin(), sizeof last_segment);
  KJ_REQUIRE(last_segment < kMaxSegments, "the message has too many segments");
  if (ahead_bytes_ < (last_segment + 3) / 2 * kWord) return 0;
  const std::size_t bytes =
      capnp::expectedSizeInWordsFromPrefix(kj::arrayPtr(ahead_.begin(), ahead_bytes_ / kWord)) *
      kWord;
  KJ_REQUIRE(bytes <= kMaxMessageBytes, "the message is larger than 64 MiB");
  return bytes;
}

kj::Promise<MaybeMessage> PooledMessageStream::tryReadMessage(kj::ArrayPtr<kj::AutoCloseFd>,
                                                              capnp::ReaderOptions options,
                                                              kj::ArrayPtr<capnp::word>) {
  if (gate_) {
    KJ_IF_MAYBE (closed, gate_()) {
      return closed->then([this, options] { return tryReadMessage(nullptr, options, nullptr); });
    }
  }
  if (const std::size_t bytes = expected_bytes()) return read_body(bytes, options);
  auto room = ahead_.asBytes().slice(ahead_bytes_, kAheadWords * kWord);
  return stream_.tryRead(room.begin(), 1, room.size())
      .then([this, options](std::size_t count) -> kj::Promise<MaybeMessage> {
        if (count == 0) return MaybeMessage(nullptr);
        ahead_bytes_ += count;
        return tryReadMessage(nullptr, options, nullptr);
      });
}

kj::Promise<MaybeMessage> PooledMessageStream::read_body(std::size_t bytes,
                                                         capnp::ReaderOptions options) {
  const auto buffer = Array<std::byte>::uninitialized(bytes);
  const std::size_t here = std::min(bytes, ahead_bytes_);
  std::memcpy(buffer.data(), ahead_.begin(), here);
  ahead_bytes_ -= here;
  std::memmove(ahead_.asBytes().begin(), ahead_.asBytes().begin() + here, ahead_bytes_);

  auto message = [this, buffer, options] {
    return MaybeMessage(
        capnp::MessageReaderAndFds{kj::heap<Reader>(buffer, buffers_, options), nullptr});
  };
  if (here == bytes) return message();
  return stream_.read(buffer.data() + here, bytes - here).then(kj::mv(message));
}

kj::Promise<void> PooledMessageStream::writeMessage(
    kj::ArrayPtr<const int>, kj::ArrayPtr<const kj::ArrayPtr<const capnp::word>> segments) {
  return counting(capnp::writeMessage(stream_, segments), 1);
}

kj::Promise<void> PooledMessageStream::writeMessages(
    kj::ArrayPtr<kj::ArrayPtr<const kj::ArrayPtr<const capnp::word>>> messages) {
  return counting(capnp::writeMessages(stream_, messages), messages.size());
}

kj::Promise<void> PooledMessageStream::counting(kj::Promise<void> write, std::size_t messages) {
  return write.then([this, messages] { count_written(messages); },
                    [this](kj::Exception&& failure) {
                      // No later message is written either.
                      for (auto& watcher : write_watchers_) watcher.second->reject(kj::cp(failure));
                      write_watchers_.clear();
                      kj::throwFatalException(kj::mv(failure));
                    });
}

void PooledMessageStream::count_written(std::size_t messages) {
  written_ += messages;
  while (!write_watchers_.empty() && write_watchers_.front().first <= written_) {
    write_watchers_.front().second->fulfill();
    write_watchers_.pop_front();
  }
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
