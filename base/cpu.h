#pragma once

#include <cfenv>

namespace embank {

// Switches this thread to IEEE arithmetic for a while. A host program may have turned on
// flush-to-zero, which would change our bits.
class StandardFloatMode {
 public:
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

#if defined(__x86_64__)
  // <cfenv> would also save the x87 unit, which is slow, and which we never use.
  StandardFloatMode() : saved_(__builtin_ia32_stmxcsr()) { __builtin_ia32_ldmxcsr(kStandard); }
  ~StandardFloatMode() { __builtin_ia32_ldmxcsr(saved_); }

 private:
  static constexpr unsigned kStandard = 0x1f80;
  unsigned saved_;
#else
  StandardFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace embank
