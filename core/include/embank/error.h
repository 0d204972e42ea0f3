#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace embank {

// Each change to a store takes its next version. An empty store is at version 0.
using Version = std::uint64_t;

// Sorted by the caller's next move. The numbers are part of the protocol.
enum class ErrorKind : std::uint8_t {
  invalid_argument = 1,  // Fix the call. Nothing changed.
  not_found,             // Fix the call. Nothing changed.
  stale_push,            // Pull again and recompute. Nothing changed.
  out_of_capacity,       // Free rows, memory or disk. Nothing changed.
  unavailable,           // Try later. For a change, see UnknownOutcome in client.h.
  timeout,               // Try later, as for `unavailable`.
  rolled_back,           // The store went back to version(): reload the rest of the model.
  unknown_client,        // Between node and client library only: the node forgot this client.
  corrupt_checkpoint,  // A checkpoint or the log is damaged. Use another; the text names the file.
  outcome_unknown,     // Between node and client library only: it becomes an UnknownOutcome.
  outdated,      // Between node and client library only: ask the lead, and send the call again.
  unauthorized,  // Give the right token, or the right ca_file. Nothing changed.
  busy,       // Between node and client library only: a limit was reached, so send the call again.
  conflict,   // A restore would undo another job's work. Nothing changed.
  postponed,  // Between node and client library only: send the change again, with a new timeout.
};

// Every failure that embank reports. The text names the cause, and the table, id or node.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, Version version = 0, std::uint64_t epoch = 0)
      : std::runtime_error(message), kind_(kind), version_(version), epoch_(epoch) {}

  ErrorKind kind() const { return kind_; }

  // For rolled_back: the version that the store went back to.
  Version version() const { return version_; }
  // For rolled_back: the epoch that the store is in now, or 0.
  std::uint64_t epoch() const { return epoch_; }

 private:
  ErrorKind kind_;
  Version version_;
  std::uint64_t epoch_;
};

}  // namespace embank
