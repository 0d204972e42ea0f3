#pragma once

#include <chrono>

namespace embank {

// Waits for a moment without sleeping. To wake a core that sleeps takes longer than a small call,
// above all in a virtual machine. After each wait in vain it sits out twice as many, so it costs
// little where things come late or the cores are busy. For one thread at a time.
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

  std::chrono::steady_clock::time_point until_;
  unsigned penalty_ = 0;
  unsigned skips_left_ = 0;
};

}  // namespace embank
