#pragma once

#include <kj/async.h>

#include <utility>

#include "actors/caf/engine.h"
#include "node/dispatch/backend.h"

namespace embank {

// Hands calls to the engine in their order. Commit requests are held until the event loop has
// nothing else to do, so that a busy lead takes many at once, and an idle one makes none wait.
class CallGatherer final : public Backend {
 public:
  explicit CallGatherer(Engine& engine) : engine_(engine) {}
  ~CallGatherer() noexcept override {}  // A promise's own destructor may throw.

  void abandon(CallState& call) override { engine_.abandon(call); }
  const ReplySizes& reply_sizes() const override { return engine_.reply_sizes(); }

  void submit(AnyCall call) override {
    const auto* const change = std::get_if<CallPtr<Change>>(&call);
    if (change == nullptr || (*change)->request.portion != Portion::commit_request) {
      flush();
      return engine_.submit(std::move(call));
    }
    if (held_.empty()) flushing_ = kj::evalLast([this] { flush(); }).eagerlyEvaluate(nullptr);
    held_.push_back(std::move(call));
    constexpr std::size_t kMostHeld = 16;
    if (held_.size() == kMostHeld) flush();
  }

 private:
  void flush() {
    if (!held_.empty()) engine_.submit(std::exchange(held_, {}));
  }

  Engine& engine_;
  std::vector<AnyCall> held_;
  kj::Promise<void> flushing_ = nullptr;
};

}  // namespace embank
