#pragma once

#include "client/transport/dialer.h"
#include "net/background_task.h"

namespace embank {

// The connection of a call leads nowhere, although it was never closed.
struct DeadConnection : NoAnswer {
  using NoAnswer::NoAnswer;
};

// Tells a dead connection from a slow node or network, while one call waits for its answer.
//
// A quiet connection gets a ping, which a node answers at once however long its calls take. If that
// stays unanswered too, the node is asked on a new connection what it has received on the old one.
// Only the node's word ends the wait: as long as it says nothing, it may merely be busy.
class Watchdog {
 public:
  // Each attempt of a call is more patient than the last, by the time that the earlier ones took.
  Watchdog(Dialer& dialer, const Deadline& deadline)
      : dialer_(dialer), earlier_attempts_(deadline.elapsed()) {}

  // Serves as a Connection::Watcher, and throws DeadConnection.
  void operator()(Connection& connection, const Deadline& deadline);

 private:
  Dialer& dialer_;
  Clock::duration earlier_attempts_;
  std::optional<std::uint64_t> progress_;
  Clock::time_point quiet_since_;
  bool has_pinged_ = false;
  std::optional<BackgroundTask<void>> inquiry_;  // It ends when the connection is known to be dead.
};

}  // namespace embank
