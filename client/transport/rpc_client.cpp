#include "client/transport/rpc_client.h"

#include <capnp/message.h>
#include <capnp/rpc.capnp.h>
#include <kj/debug.h>

#include <utility>

namespace embank {
namespace {

using RpcMessage = capnp::rpc::Message;

// It is never finished, so calls can be addressed to its answer before that has come.
constexpr std::uint32_t kBootstrapQuestion = 0;
constexpr unsigned kWordsForFinish = 8;

struct ReturnMessage final : ReceivedMessage, capnp::ResponseHook {
  using ReceivedMessage::ReceivedMessage;
};

[[noreturn]] void throw_remote(capnp::rpc::Exception::Reader remote) {
  const bool is_unimplemented = remote.getType() == capnp::rpc::Exception::Type::UNIMPLEMENTED;
  kj::throwFatalException(
      {is_unimplemented ? kj::Exception::Type::UNIMPLEMENTED : kj::Exception::Type::FAILED,
       __FILE__, __LINE__, kj::str("the node says: ", remote.getReason())});
}

}  // namespace

// A message, and the table of its segments that goes ahead of it.
class RpcClient::Outgoing final : public capnp::RequestHook {
 public:
  explicit Outgoing(unsigned first_words = capnp::SUGGESTED_FIRST_SEGMENT_WORDS)
      : builder_(first_words) {}

  RpcMessage::Builder root() { return builder_.getRoot<RpcMessage>(); }

  void add_to(WriteQueue& queue) {
    const auto segments = builder_.getSegmentsForOutput();
    table_.resize((segments.size() + 2) / 2 * 2);
    table_[0] = static_cast<std::uint32_t>(segments.size() - 1);
    queue.add(table_.data(), std::span(table_).size_bytes());
    for (std::size_t i = 0; i < segments.size(); ++i) {
      table_[i + 1] = static_cast<std::uint32_t>(segments[i].size());
      queue.add(segments[i].begin(), segments[i].asBytes().size());
    }
  }

  capnp::RemotePromise<capnp::AnyPointer> send() override { KJ_UNIMPLEMENTED("use RpcClient"); }
  kj::Promise<void> sendStreaming() override { KJ_UNIMPLEMENTED("use RpcClient"); }
  const void* getBrand() override { return nullptr; }

 private:
  capnp::MallocMessageBuilder builder_;
  std::vector<std::uint32_t> table_;
};

// Lets the schema's generated client build its calls in our messages.
class RpcClient::RequestMaker final : public capnp::ClientHook {
 public:
  capnp::Request<capnp::AnyPointer, capnp::AnyPointer> newCall(
      std::uint64_t interface, std::uint16_t method, kj::Maybe<capnp::MessageSize>) override {
    auto message = kj::heap<Outgoing>();
    capnp::rpc::Call::Builder call = message->root().initCall();
    call.setInterfaceId(interface);
    call.setMethodId(method);
    return {call.initParams().getContent(), kj::mv(message)};
  }

  VoidPromiseAndPipeline call(std::uint64_t, std::uint16_t,
                              kj::Own<capnp::CallContextHook>&&) override {
    KJ_UNIMPLEMENTED("use RpcClient");
  }
  kj::Maybe<ClientHook&> getResolved() override { return nullptr; }
  kj::Maybe<kj::Promise<kj::Own<ClientHook>>> whenMoreResolved() override { return nullptr; }
  kj::Own<ClientHook> addRef() override { return kj::heap<RequestMaker>(); }
  const void* getBrand() override { return nullptr; }
  kj::Maybe<int> getFd() override { return nullptr; }
};

RpcClient::RpcClient(kj::Own<Channel> channel)
    : channel_(kj::mv(channel)), store_(kj::Own<capnp::ClientHook>(kj::heap<RequestMaker>())) {
  auto bootstrap = kj::heap<Outgoing>();
  bootstrap->root().initBootstrap().setQuestionId(kBootstrapQuestion);
  enqueue(kj::mv(bootstrap));
}

RpcClient::~RpcClient() = default;

void RpcClient::ping(std::uint64_t connection) {
  if (ping_) return;
  auto inspect = store_.inspectRequest();
  inspect.setConnection(connection);
  ask(capnp::RequestHook::from(kj::mv(inspect)), true);
}

void RpcClient::ask(kj::Own<capnp::RequestHook> call, bool is_ping) {
  finish_answered();
  // Low numbers are the quickest for the node, and at most one other is in use.
  std::uint32_t question = kBootstrapQuestion + 1;
  while (question == call_ || question == ping_) ++question;
  (is_ping ? ping_ : call_) = question;

  kj::Own<Outgoing> message = call.downcast<Outgoing>();
  capnp::rpc::Call::Builder header = message->root().getCall();
  header.setQuestionId(question);
  store_export_ ? header.initTarget().setImportedCap(*store_export_)
                : header.initTarget().initPromisedAnswer().setQuestionId(kBootstrapQuestion);
  enqueue(kj::mv(message));
  if (!is_ping) call_ends_at_ = bytes_sent_ + unwritten_.bytes();
}

void RpcClient::finish_answered() {
  for (const std::uint32_t question : unfinished_) {
    auto finish = kj::heap<Outgoing>(kWordsForFinish);
    finish->root().initFinish().setQuestionId(question);
    enqueue(kj::mv(finish));
  }
  unfinished_.clear();
}

void RpcClient::enqueue(kj::Own<Outgoing> message) {
  outgoing_.emplace_back(kj::mv(message))->add_to(unwritten_);
}

bool RpcClient::has_succeeded() const {
  if (!answer_) return false;
  bool is_good = false;
  kj::runCatchingExceptions([&] {
    // Every reply starts with its status, so this type of reply serves for all methods.
    const auto reply = answer_->results.getAs<schema::Store::AddPartsResults>();
    is_good = reply.getStatus().getError() == schema::ErrorKind::NONE;
  });
  return is_good;
}

RpcClient::Answer RpcClient::take() {
  if (failure_) kj::throwFatalException(kj::cp(*failure_));
  unfinished_.push_back(std::exchange(call_, std::nullopt).value());
  // Over a socket, a call's `finish` goes out with the next call, which spares a packet. In memory
  // it costs none, and the node can deal with it before the next call is there.
  if (channel_->is_in_memory()) {
    finish_answered();
    kj::runCatchingExceptions([this] { write(); });  // The next call meets the same failure.
  }
  return std::exchange(answer_, std::nullopt).value();
}

Awaited::Progress RpcClient::advance() {
  const std::uint64_t before = bytes_sent_ + bytes_received_;
  try {
    if (!failure_ && !answer_) write();
    while (!failure_ && !answer_ && read_message()) handle(std::exchange(incoming_, {}));
  } catch (kj::Exception& failure) {
    failure_.emplace(kj::mv(failure));
  }
  if (failure_) return Progress::failed;
  if (answer_) return Progress::answered;
  return bytes_sent_ + bytes_received_ != before ? Progress::some : Progress::none;
}

pollfd RpcClient::request_wakeup() {
  if (answer_) return {.fd = -1};
  return {channel_->socket(), channel_->request_wakeup({true, !outgoing_.empty()})};
}

void RpcClient::write() {
  if (outgoing_.empty()) return;
  bytes_sent_ += unwritten_.write_to(*channel_);
  if (unwritten_.empty() && channel_->flush()) outgoing_.clear();
}

// Gives true once `incoming_` is a whole message.
bool RpcClient::read_message() {
  std::size_t count = 0;
  while (incoming_.empty()) {
    if (const std::size_t bytes = ahead_.expected_bytes()) {
      incoming_ = Array<std::byte>::uninitialized(bytes);
      incoming_bytes_ = ahead_.move_to(incoming_);
    } else {
      if (!read_into(ahead_.room(), count)) return false;
      ahead_.grow(count);
    }
  }
  for (; incoming_bytes_ < incoming_.size(); incoming_bytes_ += count) {
    if (!read_into(std::span(incoming_).subspan(incoming_bytes_), count)) return false;
  }
  return true;
}

bool RpcClient::read_into(std::span<std::byte> room, std::size_t& count) {
  count = channel_->read(room);
  if (count == 0 && channel_->has_ended()) throw_disconnected("the node has closed it");
  bytes_received_ += count;
  return count > 0;
}

void RpcClient::handle(const Array<std::byte>& buffer) {
  auto message = kj::heap<ReturnMessage>(buffer, buffers_);
  const RpcMessage::Reader root = message->getRoot<RpcMessage>();
  if (root.isAbort()) throw_remote(root.getAbort());
  KJ_REQUIRE(root.isReturn(), "the node has sent what is no answer");
  const capnp::rpc::Return::Reader answer = root.getReturn();
  if (answer.isException()) throw_remote(answer.getException());
  KJ_REQUIRE(answer.isResults(), "the node's answer has no results");
  if (answer.getAnswerId() == kBootstrapQuestion) {
    const auto exports = answer.getResults().getCapTable();
    if (exports.size() == 1 && exports[0].isSenderHosted()) {
      store_export_ = exports[0].getSenderHosted();
    }
  } else if (answer.getAnswerId() == ping_) {
    unfinished_.push_back(std::exchange(ping_, std::nullopt).value());
  } else {
    // After an early answer, the rest of the call would be written from arrays that are gone.
    KJ_REQUIRE(answer.getAnswerId() == call_ && bytes_sent_ >= call_ends_at_,
               "the node has answered what was not asked");
    answer_ = Answer{answer.getResults().getContent(), kj::mv(message)};
  }
}

}  // namespace embank
