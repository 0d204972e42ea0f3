#include "node/rpc/open_questions.h"

#include <capnp/rpc.capnp.h>
#include <doctest/doctest.h>

namespace embank::testing {
namespace {

TEST_CASE("a question's id is free again only after its finish") {
  capnp::MallocMessageBuilder call;
  call.initRoot<capnp::rpc::Message>().initCall().setQuestionId(9);
  capnp::MallocMessageBuilder finish;
  finish.initRoot<capnp::rpc::Message>().initFinish().setQuestionId(9);

  OpenQuestions questions;
  const auto send = [&](capnp::MessageBuilder& message) {
    capnp::SegmentArrayMessageReader reader(message.getSegmentsForOutput());
    questions.inspect(reader);
  };
  send(call);
  send(finish);
  send(call);
  CHECK_THROWS_AS(send(call), kj::Exception);
}

}  // namespace
}  // namespace embank::testing
