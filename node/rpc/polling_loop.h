#pragma once

#include <kj/async.h>

#include "base/poller.h"

namespace embank {

// Runs the RPC server's event loop. After a message it polls for a moment before it sleeps, since a
// client in a loop sends the next at once.
class PollingLoop {
 public:
  // Call it whenever a message has been read or written.
  void note_message() {
    ++messages_;
    if (waker_.get() != nullptr) waker_->fulfill();
  }

  void run_until(kj::Promise<void> end, kj::WaitScope& scope) {
    bool has_ended = false;
    kj::ForkedPromise<void> ended = end.fork();
    while (!has_ended) {
      auto message = kj::newPromiseAndFulfiller<void>();
      waker_ = kj::mv(message.fulfiller);
      ended.addBranch()
          .then([&] { has_ended = true; })
          .exclusiveJoin(kj::mv(message.promise))
          .wait(scope);
      waker_ = nullptr;
      // A poll returns only once the loop is idle, so it too must watch for the end.
      kj::Promise<void> ending = ended.addBranch();
      if (ending.poll(scope)) continue;
      std::uint64_t seen = messages_;
      while (poller_.poll([&] { return ending.poll(scope) || messages_ != seen; }) &&
             messages_ != seen) {
        seen = messages_;
      }
    }
  }

 private:
  Poller poller_;
  std::uint64_t messages_ = 0;
  kj::Own<kj::PromiseFulfiller<void>> waker_;
};

}  // namespace embank
