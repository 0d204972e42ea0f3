#pragma once

#include "actors/commit/presence.h"
#include "actors/node_state.h"

namespace embank {

// The lead's record of whether each draft's client is still there. A draft whose client has gone is
// an orphan, which would hold its memory for ever if the lead did not drop it.
class DraftOwners {
 public:
  // A client that lost its connection gets this long to make another.
  static constexpr auto kTimeToReconnect = std::chrono::seconds(3);
  // After a start, the lead knows of no client, and each gets this long to go on with its draft.
  static constexpr auto kTimeAfterStart = std::chrono::seconds(10);

  explicit DraftOwners(const NodeState& node) : node_(node) {}

  void open_epoch();
  // The call made or changed that table. Nothing is noted unless it is a draft. It also speaks for
  // the client's other drafts, which a copy of many tables has finished and does not name again.
  void note(TableId table, const CallState& call);

  // The drafts to drop now. Time counts against a client only while the lead `serves`. A draft that
  // is still there some seconds later is given again.
  std::vector<TableRef> take_orphans(Clock::time_point now, bool serves);
  Clock::time_point next_deadline() const;

 private:
  struct Owner {
    std::uint64_t client = 0;   // As in Author. 0 if it is not known.
    bool is_unclaimed = false;  // No call has named the draft since the start.
    Presence presence;
    Clock::duration patience = kTimeToReconnect;
    std::optional<Clock::time_point> missed_since;
  };

  const NodeState& node_;
  std::map<TableId, Owner> owners_;
  // By client: the draft from before the start that it went on with.
  std::map<std::uint64_t, TableId> resumed_;
  Clock::time_point next_look_;
};

}  // namespace embank
