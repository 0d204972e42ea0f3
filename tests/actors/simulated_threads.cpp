#include "tests/actors/simulated_threads.h"

#include <cxxabi.h>

#include <cstring>
#include <utility>

#include "tests/support/fiber_switch.h"

namespace embank::testing {

// Runs one task after another, so that its stack is used again.
class SimulatedThreads::Fiber {
 public:
  static inline Fiber* running = nullptr;
  static inline std::vector<std::unique_ptr<Fiber>> idle;

  std::function<void()> task;  // Empty once it has ended.
  Clock::time_point wakes_at;
  const std::function<bool()>* wakes_if = nullptr;

  // Runs the task until it waits or ends. Throws what it threw.
  void resume() {
    running = this;
    caller_ = fibers::this_context();
    swap_exceptions();
    fibers::switch_to(own_);
    swap_exceptions();
    running = nullptr;
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  void suspend() { fibers::switch_to(caller_); }

 private:
  static constexpr std::size_t kStackBytes = std::size_t{256} << 10;

  // The layout of __cxa_eh_globals in the Itanium C++ ABI.
  struct Exceptions {
    void* caught = nullptr;
    unsigned uncaught = 0;
  };

  [[noreturn]] static void main(fibers::Transfer transfer) {
    Fiber& self = *running;
    fibers::arrive(self.caller_, transfer);
    while (true) {
      try {
        self.task();
      } catch (...) {
        self.failure_ = std::current_exception();
      }
      self.task = nullptr;
      self.suspend();
    }
  }

  // The runtime keeps the exceptions in flight for each thread. The client waits inside catch
  // blocks, so without this a fiber would rethrow the exception of another.
  void swap_exceptions() {
    const Exceptions saved = exceptions_;
    std::memcpy(&exceptions_, static_cast<void*>(abi::__cxa_get_globals()), sizeof saved);
    std::memcpy(static_cast<void*>(abi::__cxa_get_globals()), &saved, sizeof saved);
  }

  std::vector<std::byte> stack_ = std::vector<std::byte>(kStackBytes);
  fibers::Context own_ = fibers::make_fiber(stack_, main);
  fibers::Context caller_;
  Exceptions exceptions_;
  std::exception_ptr failure_;
};

SimulatedThreads::SimulatedThreads() = default;

SimulatedThreads::~SimulatedThreads() {
  while (!fibers_.empty()) {
    advance(std::chrono::hours(1));
    run();
  }
}

void SimulatedThreads::start(std::function<void()> task) {
  if (Fiber::idle.empty()) Fiber::idle.push_back(std::make_unique<Fiber>());
  Fiber& fiber = *fibers_.emplace_back(std::move(Fiber::idle.back()));
  Fiber::idle.pop_back();
  fiber.task = std::move(task);
  fiber.wakes_at = now_;
}

void SimulatedThreads::run() {
  // Whatever a fiber does may wake an earlier one, so the search begins anew after each.
  for (auto next = fibers_.begin(); next != fibers_.end();) {
    Fiber& fiber = **next;
    if (!fiber.task) {
      Fiber::idle.push_back(std::move(*next));
      next = fibers_.erase(next);
    } else if (fiber.wakes_at <= now_ || (*fiber.wakes_if)()) {
      fiber.resume();
      next = fibers_.begin();
    } else {
      ++next;
    }
  }
}

bool SimulatedThreads::wait_for(Clock::duration most, const std::function<bool()>& done) {
  Fiber::running->wakes_at = now_ + most;
  Fiber::running->wakes_if = &done;
  Fiber::running->suspend();
  return done();
}

bool SimulatedThreads::wait_for(std::condition_variable&, std::unique_lock<std::mutex>& lock,
                                Clock::duration most, const std::function<bool()>& done) {
  lock.unlock();
  const bool is_done = wait_for(most, done);
  lock.lock();
  return is_done;
}

void SimulatedThreads::sleep_for(Clock::duration length) {
  wait_for(length, [] { return false; });
}

}  // namespace embank::testing
