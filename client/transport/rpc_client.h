#pragma once

#include <capnp/capability.h>

#include <optional>

#include "client/transport/awaited.h"
#include "net/channel.h"
#include "net/framing.h"
#include "schemas/embank.capnp.h"

namespace embank {

// The caller's side of Cap'n Proto RPC, as far as the schema uses it: one call at a time, and a
// ping beside it, to the bootstrap capability. The library's own client needs an event loop, which
// takes three more descriptors and can serve only its own thread. For one thread at a time.
class RpcClient final : public Awaited {
 public:
  explicit RpcClient(kj::Own<Channel> channel);
  RpcClient(const RpcClient&) = delete;
  RpcClient& operator=(const RpcClient&) = delete;
  ~RpcClient();

  const Channel& channel() const { return *channel_; }
  const MessageBuffers& buffers() const { return *buffers_; }

  // Makes requests, which are then given to `send`.
  schema::Store::Client& store() { return store_; }

  // The call goes out as this is advanced. The arrays that it refers to must live until then.
  template <class Params, class Results>
  void send(capnp::Request<Params, Results>& call) {
    ask(capnp::RequestHook::from(kj::mv(call)), false);
  }
  // Has the node send a few bytes, unless an earlier ping is still unanswered.
  void ping(std::uint64_t connection);

  // Whether a call was sent whose answer has not been taken.
  bool has_call() const { return call_.has_value(); }
  // Whether its answer is here, and has no error.
  bool has_succeeded() const;
  // Once it has been answered, or has failed. Throws kj::Exception if it has failed.
  template <class Results>
  capnp::Response<Results> take_answer() {
    Answer answer = take();
    return {answer.results.getAs<Results>(), kj::mv(answer.message)};
  }

  // A number that changes when any byte has been received, or many have been sent.
  std::uint64_t traffic() const { return bytes_received_ + (bytes_sent_ >> 16); }

  Progress advance() override;
  pollfd request_wakeup() override;
  void note_wakeup() override { channel_->note_wakeup(); }

 private:
  class Outgoing;
  class RequestMaker;

  struct Answer {
    capnp::AnyPointer::Reader results;
    kj::Own<capnp::ResponseHook> message;
  };

  void ask(kj::Own<capnp::RequestHook> call, bool is_ping);
  void finish_answered();
  void enqueue(kj::Own<Outgoing> message);
  Answer take();
  void write();
  bool read_message();
  bool read_into(std::span<std::byte> room, std::size_t& count);
  void handle(const Array<std::byte>& buffer);

  kj::Own<Channel> channel_;
  schema::Store::Client store_;
  std::optional<std::uint32_t> store_export_;  // The node's number for it, once that is known.

  std::optional<std::uint32_t> call_;
  std::optional<std::uint32_t> ping_;
  std::vector<std::uint32_t> unfinished_;  // Answered questions, which the node is yet to be told.
  std::optional<Answer> answer_;
  std::optional<kj::Exception> failure_;

  std::vector<kj::Own<Outgoing>> outgoing_;  // What `unwritten_` refers to.
  WriteQueue unwritten_;
  std::uint64_t bytes_sent_ = 0;
  std::uint64_t call_ends_at_ = 0;  // What `bytes_sent_` is once the call has been written.

  ReadAhead ahead_;
  Array<std::byte> incoming_;  // The message that is being read, once its size is known.
  std::size_t incoming_bytes_ = 0;
  std::shared_ptr<MessageBuffers> buffers_ = std::make_shared<MessageBuffers>();
  std::uint64_t bytes_received_ = 0;
};

}  // namespace embank
