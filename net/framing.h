// Cap'n Proto's standard framing, read into pooled buffers that can outlive their message. Rows
// then go from the channel to a shard, or to the user, with no further copy and no page faults.
#pragma once

#include <capnp/serialize.h>

#include "schemas/message_buffers.h"

namespace embank {

inline constexpr std::size_t kMaxMessageBytes = std::size_t{64} << 20;

capnp::ReaderOptions reader_options();

// Throws what closes the connection, with an abort that has this text.
[[noreturn]] void refuse_message(const char* why);

// The start of what arrives is read into this, so that several small messages take one read.
class ReadAhead {
 public:
  static constexpr std::size_t kBytes = std::size_t{8} << 10;

  std::size_t size() const { return size_; }
  std::span<std::byte> room();
  // That many bytes were read into room().
  void grow(std::size_t bytes) { size_ += bytes; }

  // The size of the next message, or 0 if its segment table has not all arrived. Refuses a message
  // that is beyond the protocol's limits.
  std::size_t expected_bytes() const;
  // Moves as much as fits, or as there is, and gives how much that was.
  std::size_t move_to(std::span<std::byte> to);

 private:
  kj::Array<capnp::word> words_ = kj::heapArray<capnp::word>(kBytes / sizeof(capnp::word));
  std::size_t size_ = 0;
};

// A whole message, whose buffer is among `buffers` for as long as this lives.
class ReceivedMessage : public capnp::FlatArrayMessageReader {
 public:
  ReceivedMessage(const Array<std::byte>& buffer, std::shared_ptr<MessageBuffers> buffers);
  ~ReceivedMessage() noexcept(false) override { buffers_->erase(entry_); }

 private:
  std::shared_ptr<MessageBuffers> buffers_;
  MessageBuffers::iterator entry_;
};

}  // namespace embank
