#pragma once

#include <deque>

#include "actors/commit/participant.h"
#include "actors/role.h"

namespace embank {

// Decides whether a call may begin now, must wait, or is refused, and keeps the calls that wait in
// the order of their arrival.
class CallAdmission {
 public:
  CallAdmission(const NodeState& node, Runtime& runtime, const Role& role, const WalClient& wal,
                const Participant& participant)
      : node_(node), runtime_(runtime), role_(role), wal_(wal), participant_(participant) {}

  // The error for a call that was sent to the wrong node. No wait can mend that.
  std::optional<Error> misdirected(const AnyCall& call) const;
  // Keeps the call if it must wait, and says whether it did.
  bool hold_back(const AnyCall& call);
  // The error for a call that need not wait, but cannot be served.
  std::optional<Error> refusal(const AnyCall& call) const;
  // The error for any change that needs room in a log that no checkpoint can cut.
  std::optional<Error> full_log() const;

  // Passes each call whose wait is over to `begin`.
  void release(const std::function<void(const AnyCall&)>& begin);
  bool parts_wait_for_room() const;

  // Ends the calls whose deadline has passed or whose caller is gone.
  void tick(Clock::time_point now);
  Clock::time_point next_deadline() const;

 private:
  Pause pause_for(const AnyCall& call) const;
  bool lags_behind(const CallState& call) const;
  Error expiry(const AnyCall& call) const;

  const NodeState& node_;
  Runtime& runtime_;
  const Role& role_;
  const WalClient& wal_;
  const Participant& participant_;
  std::deque<AnyCall> waiting_;
  FullQueue full_queue_ = FullQueue::none;
};

}  // namespace embank
