#pragma once

#include <kj/async.h>

#include <utility>

#include "actors/caf/engine.h"
#include "node/dispatch/backend.h"

namespace embank {

// Hands each thread's calls to the engine in their order. Commit requests are held until that
// thread's event loop has nothing else to do, so that a busy lead takes many at once, and an idle
// one makes none wait.
class CallGatherer final : public Backend {
 public:
  explicit CallGatherer(Engine& engine) : engine_(engine) {}

  void abandon(CallState& call) override { engine_.abandon(call); }
  const ReplySizes& reply_sizes() const override { return engine_.reply_sizes(); }

  void submit(AnyCall call) override {
    const auto* const change = std::get_if<CallPtr<Change>>(&call);
    if (change == nullptr || (*change)->request.portion != Portion::commit_request) {
      flush();
      return engine_.submit(std::move(call));
    }
    if (held.empty()) kj::evalLast([this] { flush(); }).detach([](kj::Exception&&) {});
    held.push_back(std::move(call));
    constexpr std::size_t kMostHeld = 16;
    if (held.size() == kMostHeld) flush();
  }

 private:
  void flush() {
    if (!held.empty()) engine_.submit(std::exchange(held, {}));
  }

  Engine& engine_;
  static inline thread_local std::vector<AnyCall> held;
};

}  // namespace embank
