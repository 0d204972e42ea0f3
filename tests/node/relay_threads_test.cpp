#include "node/dispatch/relay_threads.h"

#include <doctest/doctest.h>

#include <atomic>
#include <latch>
#include <set>
#include <thread>

namespace embank {
namespace {

TEST_CASE("routed calls take turns on a few threads") {
  std::mutex mutex;
  std::set<std::thread::id> used;
  std::latch all_given(1);
  std::atomic<int> done = 0;
  {
    RelayThreads threads(3);
    const auto task = [&](const RelayThreads::StepAside&) {
      all_given.wait();
      const std::lock_guard lock(mutex);
      used.insert(std::this_thread::get_id());
      ++done;
    };
    for (int i = 0; i < 200; ++i) threads.run(task, false);
    all_given.count_down();
  }
  CHECK(done == 200);
  CHECK(used.size() <= 3);
}

TEST_CASE("routed calls that wait for each other all get a thread") {
  for (const bool is_known_to_wait : {false, true}) {
    constexpr int kCalls = 20;
    std::latch all_running(kCalls);
    {
      RelayThreads threads(2);
      const auto task = [&](const RelayThreads::StepAside& step_aside) {
        if (!is_known_to_wait) step_aside();
        all_running.arrive_and_wait();
      };
      for (int i = 0; i < kCalls; ++i) threads.run(task, is_known_to_wait);
    }
    CHECK(all_running.try_wait());
  }
}

}  // namespace
}  // namespace embank
