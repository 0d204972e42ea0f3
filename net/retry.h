#pragma once

#include "net/deadline.h"

namespace embank {

// A node gave no answer: it is out of reach (unavailable), or the deadline passed (timeout). Unlike
// an error that the node sent, this is worth another attempt.
class NoAnswer : public Error {
 public:
  NoAnswer(ErrorKind kind, const std::string& message, bool maybe_delivered)
      : Error(kind, message), maybe_delivered_(maybe_delivered) {}

  // False only if the request certainly did not reach the node.
  bool maybe_delivered() const { return maybe_delivered_; }
  // The same error, for a caller whose own request was not the one that may have been delivered.
  NoAnswer undelivered() const { return {kind(), what(), false}; }

 private:
  bool maybe_delivered_;
};

// Tries again after each NoAnswer, until the deadline. Sets `maybe_delivered` if an attempt that
// got no answer may have reached the node.
template <class Attempt>
auto until_answered(const Deadline& deadline, bool& maybe_delivered, Attempt attempt) {
  for (Clock::duration pause = std::chrono::milliseconds(1);; pause *= 2) {
    try {
      return attempt();
    } catch (const NoAnswer& silence) {
      maybe_delivered = maybe_delivered || silence.maybe_delivered();
      pause = std::min(pause, deadline.slice());
      deadline.scheduler().sleep_for(pause);
      if (deadline.passed()) throw;
      deadline.check_interrupt();
    }
  }
}

}  // namespace embank
