// A forked child has only the thread that forked. A lock that another thread held at that moment
// stays locked in the child for ever, and so does the hidden guard of a function-local static that
// was being initialized. Code that a client runs keeps process-wide state only in these two ways.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>
#include <utility>

namespace embank {

// While a thread holds one, a fork by another thread waits. It is for calls into libraries that
// have process-wide locks of their own, such as OpenSSL, KJ and the resolver. Guards may be nested.
class ForkGuard {
 public:
  ForkGuard() { set_depth(depth + 1); }
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard() { set_depth(depth - 1); }

  // Suspends this thread's guards, for a time in which it waits or runs the user's code.
  class Lift {
   public:
    Lift() : depth_(depth) { set_depth(0); }
    Lift(const Lift&) = delete;
    Lift& operator=(const Lift&) = delete;
    ~Lift() { set_depth(depth_); }

   private:
    unsigned depth_;
  };

  // The number of forks between the start of the program and this process.
  static unsigned generation() { return forks.load(std::memory_order_relaxed); }

 private:
  static constexpr auto kNap = std::chrono::microseconds(100);

  static void set_depth(unsigned wanted) {
    const unsigned before = std::exchange(depth, wanted);
    if (before > 0 && wanted == 0) --guarded_threads;
    if (before > 0 || wanted == 0) return;
    for (++guarded_threads; forking_threads > 0; ++guarded_threads) {
      --guarded_threads;
      while (forking_threads > 0) std::this_thread::sleep_for(kNap);
    }
  }

  static void before_fork() {
    ++forking_threads;
    // A guard that lasts longer is a name lookup that waits for the network, and holds no lock.
    const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    while (guarded_threads > (depth > 0 ? 1U : 0U) && std::chrono::steady_clock::now() < end) {
      std::this_thread::sleep_for(kNap);
    }
  }

  static void in_parent() { --forking_threads; }

  static void in_child() {
    ++forks;
    forking_threads = 0;
    guarded_threads = depth > 0 ? 1 : 0;
  }

  static inline thread_local unsigned depth = 0;
  static inline std::atomic<unsigned> guarded_threads = 0;
  static inline std::atomic<unsigned> forking_threads = 0;
  static inline std::atomic<unsigned> forks = 0;
  // This runs as the library is loaded, and so before any thread can be in it.
  static inline const int kRegistered = pthread_atfork(before_fork, in_parent, in_child);
};

// The one T of this process. It is made at the first use, and a forked child makes its own. It is
// never destroyed, so it may be used until the process ends.
template <class T>
T& of_this_process() {
  struct Instance {
    unsigned generation = ForkGuard::generation();
    T value;
  };
  static constinit std::atomic<Instance*> current = nullptr;
  Instance* found = current;
  if (found != nullptr && found->generation == ForkGuard::generation()) return found->value;
  auto made = std::make_unique<Instance>();
  if (current.compare_exchange_strong(found, made.get())) found = made.release();
  return found->value;
}

}  // namespace embank
