#pragma once

#include "node/dispatch/backend.h"
#include "tests/fuzz/target.h"
#include "tests/support/queued_node.h"

namespace embank::fuzz {

// Its data is in /data, and its checkpoints in /data/checkpoints.
StoreSettings durable_settings();

// What it draws is the same in every run.
NodeContext context_on(std::shared_ptr<FileSystem> files, const StoreSettings& settings);

// A node that is alone, behind the interface that the RPC front uses.
class ThreadlessNode final : public Backend {
 public:
  // Throws Error if the files hold no store that it can open.
  ThreadlessNode(std::shared_ptr<FileSystem> files, const StoreSettings& settings);

  void submit(AnyCall call) override;
  void abandon(CallState& call) override;
  const ReplySizes& reply_sizes() const override { return node_.context().reply_sizes; }

  // Until no message is left. False if there was none.
  bool work();

  // Throws the call's Error.
  template <class Request>
  typename Request::Reply ask(Request request) {
    const auto call = std::make_shared<Call<Request>>();
    call->request = std::move(request);
    call->on_done = [] {};
    submit(call);
    work();
    require(call->on_done == nullptr, "a call was never answered");
    if (call->error()) throw Error(*call->error());
    return call->reply;
  }

 private:
  testing::QueuedNode node_;
};

}  // namespace embank::fuzz
