#include "node/rpc/open_questions.h"

#include <capnp/rpc.capnp.h>

#include <algorithm>

#include "net/message_stream.h"

namespace embank {

constexpr std::size_t kMostBootstraps = 64;
constexpr std::uint64_t kUsualQuestions = 4096;
constexpr std::uint64_t kMostQuestions = 1 << 20;
constexpr std::uint64_t kBytesForQuestion = 128;

void OpenQuestions::inspect(capnp::MessageReader& message) {
  using capnp::rpc::Message;
  const Message::Reader root = message.getRoot<Message>();
  switch (root.which()) {
    case Message::BOOTSTRAP:
      if (bootstraps_.size() == kMostBootstraps)
        refuse_message("at most 64 bootstraps may be open");
      bootstraps_.push_back(root.getBootstrap().getQuestionId());
      break;
    case Message::CALL: {
      const capnp::rpc::Call::Reader call = root.getCall();
      const auto target = call.getTarget();
      const bool is_for_store =
          target.isImportedCap() ||
          (target.isPromisedAnswer() &&
           std::ranges::count(bootstraps_, target.getPromisedAnswer().getQuestionId()) > 0);
      if (!is_for_store || !call.getSendResultsTo().isCaller() ||
          call.getParams().getCapTable().size() > 0) {
        refuse_message("a call must be to the bootstrap capability, and pass none");
      }
      // The RPC system would refuse it too, but then no longer cancel the first call.
      if (!calls_.insert(call.getQuestionId()).second)
        refuse_message("a question's id may be used again only after its finish");
      if (calls_.size() > kMostQuestions)
        refuse_message("at most 1,048,576 calls may be left unfinished");
      break;
    }
    case Message::FINISH:
      std::erase(bootstraps_, root.getFinish().getQuestionId());
      calls_.erase(root.getFinish().getQuestionId());
      break;
    case Message::RELEASE:
    case Message::ABORT:
      break;
    default:
      refuse_message("a node takes only bootstrap, call, finish, release and abort messages");
  }
}

std::uint64_t OpenQuestions::excess_bytes() const {
  return (std::max<std::uint64_t>(calls_.size(), kUsualQuestions) - kUsualQuestions) *
         kBytesForQuestion;
}

}  // namespace embank
