// Switches between stacks within one thread, in a way that the sanitizers can follow.
#pragma once

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/common_interface_defs.h>
#elif defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>
#endif
#include <boost/context/detail/fcontext.hpp>

#include <cstddef>
#include <span>

namespace embank::fibers {

using Transfer = boost::context::detail::transfer_t;

// A fiber, or the thread's own stack, while it is not running.
struct Context {
  boost::context::detail::fcontext_t resume = nullptr;
  const void* stack = nullptr;
  std::size_t stack_bytes = 0;
  void* tsan_fiber = nullptr;
};

// The first switch to this fiber calls `main`, which must begin with arrive() and never return.
inline Context make_fiber(std::span<std::byte> stack, void (*main)(Transfer)) {
  Context fiber{
      boost::context::detail::make_fcontext(stack.data() + stack.size(), stack.size(), main),
      stack.data(), stack.size()};
#if defined(__SANITIZE_THREAD__)
  fiber.tsan_fiber = __tsan_create_fiber(0);
#endif
  return fiber;
}

// Stands for the caller's own stack, for fibers to switch back to.
inline Context this_context() {
  Context own;
#if defined(__SANITIZE_THREAD__)
  own.tsan_fiber = __tsan_get_current_fiber();
#endif
  return own;
}

// Completes a switch, and records where the side that made it is to be resumed.
inline void arrive(Context& from, Transfer transfer, [[maybe_unused]] void* asan_stack = nullptr) {
  from.resume = transfer.fctx;
#if defined(__SANITIZE_ADDRESS__)
  __sanitizer_finish_switch_fiber(asan_stack, &from.stack, &from.stack_bytes);
#endif
}

// Returns when `other` switches back.
inline void switch_to(Context& other) {
  void* asan_stack = nullptr;
#if defined(__SANITIZE_ADDRESS__)
  __sanitizer_start_switch_fiber(&asan_stack, other.stack, other.stack_bytes);
#elif defined(__SANITIZE_THREAD__)
  __tsan_switch_to_fiber(other.tsan_fiber, 0);
#endif
  const Transfer back = boost::context::detail::jump_fcontext(other.resume, nullptr);
  arrive(other, back, asan_stack);
}

}  // namespace embank::fibers
