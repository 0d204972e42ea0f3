#pragma once

#include <cfenv>

namespace embank {

// The cores that this process may use, by its affinity and its cgroup's quota.
unsigned usable_cores();

// Switches this thread to IEEE arithmetic for a while. A host program may have turned on
// flush-to-zero, which would change our bits.
class StandardFloatMode {
 public:
  StandardFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;
  ~StandardFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

}  // namespace embank
