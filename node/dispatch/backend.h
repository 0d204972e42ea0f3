#pragma once

#include "actors/call.h"
#include "actors/reply_sizes.h"

namespace embank {

// Ties together the messages of a read that its client has split.
struct SplitRead {
  std::shared_ptr<const void> lease;  // The backend's to set.
};

// What answers the calls of the RPC front, which uses it from one thread.
class Backend {
 public:
  virtual ~Backend() = default;

  // The call's `on_done` runs once, on any thread, and possibly before this returns.
  virtual void submit(AnyCall call) = 0;
  virtual void submit_piece(const CallPtr<Read>& call, const std::shared_ptr<SplitRead>&) {
    submit(call);
  }

  // Its caller is gone.
  virtual void abandon(CallState& call) = 0;

  virtual const ReplySizes& reply_sizes() const = 0;
};

}  // namespace embank
