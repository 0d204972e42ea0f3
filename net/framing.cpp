#include "net/framing.h"

#include <cstring>

namespace embank {

constexpr std::size_t kWord = sizeof(capnp::word);
constexpr std::uint32_t kMaxSegments = 512;

void refuse_message(const char* why) {
  kj::throwFatalException({kj::Exception::Type::FAILED, __FILE__, __LINE__, kj::heapString(why)});
}

capnp::ReaderOptions reader_options() {
  // Each call of a getter counts against the limit, and some fields are fetched twice.
  return {.traversalLimitInWords = 2 * kMaxMessageBytes / kWord, .nestingLimit = 32};
}

std::span<std::byte> ReadAhead::room() {
  return std::span(reinterpret_cast<std::byte*>(words_.begin()), kBytes).subspan(size_);
}

std::size_t ReadAhead::expected_bytes() const {
  if (size_ < kWord) return 0;
  std::uint32_t last_segment = 0;
  std::memcpy(&last_segment, words_.begin(), sizeof last_segment);
  if (last_segment >= kMaxSegments) refuse_message("a message may have at most 512 segments");
  if (size_ < (last_segment + 3) / 2 * kWord) return 0;
  const std::size_t bytes =
      capnp::expectedSizeInWordsFromPrefix(kj::arrayPtr(words_.begin(), size_ / kWord)) * kWord;
  if (bytes > kMaxMessageBytes) refuse_message("a message may have at most 64 MiB");
  return bytes;
}

std::size_t ReadAhead::move_to(std::span<std::byte> to) {
  const std::size_t count = std::min(to.size(), size_);
  kj::byte* const first = words_.asBytes().begin();
  std::memcpy(to.data(), first, count);
  size_ -= count;
  std::memmove(first, first + count, size_);
  return count;
}

ReceivedMessage::ReceivedMessage(const Array<std::byte>& buffer,
                                 std::shared_ptr<MessageBuffers> buffers)
    : FlatArrayMessageReader(
          {reinterpret_cast<const capnp::word*>(buffer.data()), buffer.size() / kWord},
          reader_options()),
      buffers_(std::move(buffers)),
      entry_(buffers_->emplace(buffer.data(), buffer).first) {}

}  // namespace embank
