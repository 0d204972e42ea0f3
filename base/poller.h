#pragma once

#include <chrono>

namespace embank {

// Spins briefly before a thread would sleep, because waking a core takes longer than a small call,
// above all in a virtual machine. Each spin in vain doubles the number of waits that do not spin,
// so it costs little where results come late or the cores are busy. For one thread at a time.
class Poller {
 public:
  // False if the caller has to sleep after all.
  template <class Ready>
  bool poll(Ready ready) {
    if (!begin_spin()) return false;
    while (!ready()) {
      if (!keeps_spinning()) return false;
    }
    penalty_ = 0;
    return true;
  }

 private:
  bool begin_spin();
  bool keeps_spinning();

  std::chrono::steady_clock::time_point began_;
  unsigned penalty_ = 0;
  unsigned skips_left_ = 0;
};

}  // namespace embank
