#include "net/polling_port.h"

#include <algorithm>
#include <utility>

namespace embank {

void PollingPort::add(Polled& polled) {
  if (std::ranges::find(polled_, &polled) == polled_.end()) polled_.push_back(&polled);
}

bool PollingPort::poll() {
  for (Polled* const each : polled_) each->look();
  return UnixEventPort::poll();
}

bool PollingPort::wait() {
  bool was_woken = false;
  unsigned looks = 0;
  const auto has_news = [&] {
    // Memory is looked at more often than the sockets, which take a system call.
    constexpr unsigned kLooksPerCall = 32;
    for (Polled* const each : polled_) each->look();
    if (polled_.empty() || looks++ % kLooksPerCall == 0) was_woken = UnixEventPort::poll();
    return was_woken || loop_.isRunnable() || had_traffic_;
  };
  if (std::exchange(had_traffic_, false) && poller_.poll(has_news)) {
    // An event that moves no bytes, such as the end of a call, is followed by some that do.
    had_traffic_ = true;
    return was_woken;
  }
  for (Polled* const each : std::exchange(polled_, {})) each->request_wakeup();
  return loop_.isRunnable() || had_traffic_ ? UnixEventPort::poll() : UnixEventPort::wait();
}

}  // namespace embank
