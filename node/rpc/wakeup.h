#pragma once

#include <kj/async.h>

#include <functional>
#include <memory>

namespace embank {

// A promise of this thread's event loop, and a function by which any thread resolves it.
struct Wakeup {
  kj::Promise<void> woken;
  std::function<void()> wake;
};

inline Wakeup make_wakeup() {
  auto pair = kj::newPromiseAndCrossThreadFulfiller<void>();
  const auto fulfiller = std::make_shared<decltype(pair.fulfiller)>(kj::mv(pair.fulfiller));
  return {kj::mv(pair.promise), [fulfiller] { (*fulfiller)->fulfill(); }};
}

}  // namespace embank
