#pragma once

#include <poll.h>

#include <span>

#include "base/poller.h"
#include "core/requests/requests.h"

namespace embank {

// An answer that is on its way over a channel. One thread can wait for several at once.
class Awaited {
 public:
  enum class Progress : std::uint8_t { none, some, answered, failed };

  // Moves what bytes it can. Once it has been answered or has failed, it keeps saying so.
  virtual Progress advance() = 0;
  // As those of Channel.
  virtual pollfd request_wakeup() = 0;
  virtual void note_wakeup() = 0;

 protected:
  ~Awaited() = default;
};

// Waits until all are answered, or one has failed. Gives false if `until` came first.
bool await_all(std::span<Awaited* const> all, Poller& poller, Clock::time_point until);

}  // namespace embank
