#pragma once

#include "actors/call.h"
#include "actors/reply_sizes.h"

namespace embank {

// Shared by the pieces of a read that its client has split over several calls.
struct SplitRead {
  std::shared_ptr<const void> lease;  // Set by a backend, to answer all pieces from one version.
};

// The store, as the dispatcher sees it: the engine, or a follower's ServingStore. Thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  // The call's `on_done` runs once, on any thread, and possibly before this returns.
  virtual void submit(AnyCall call) = 0;
  virtual void submit_piece(const CallPtr<Read>& call, const std::shared_ptr<SplitRead>&) {
    submit(call);
  }

  // The call's client is gone. Its `on_done` still runs.
  virtual void abandon(CallState& call) = 0;

  virtual const ReplySizes& reply_sizes() const = 0;

  // Whether reading a checkpoint's files keeps it from being pruned for a while.
  virtual bool reads_pin_checkpoints() const { return true; }
};

}  // namespace embank
