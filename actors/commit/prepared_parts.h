#pragma once

#include "actors/commit/change_plan.h"
#include "core/training/held_changes.h"

namespace embank {

// Whether a node can commit a part.
struct Vote {
  Ticket ticket = 0;
  std::optional<Error> refusal;   // By a shard.
  std::optional<Error> unlogged;  // By the log.
};
using OnVote = std::function<void(const Vote&)>;

// The parts that a Participant holds, with the memory that they take and their leases. A lease
// frees the part of a client that went away between the two phases.
class PreparedParts {
 public:
  struct Part : HeldChange {
    std::shared_ptr<CallState> call;  // Set while the part is being prepared.
    OnVote on_vote;
    Vote vote;
    std::uint64_t digest = 0;
    std::vector<ShardName> shards;
    std::size_t unanswered = 0;  // By its shards and the log.
    // A part that was found in the log at a start. It is on no shard until a decision names it.
    std::optional<Change> dormant;
    std::uint64_t beats_left = 0;  // Of its lease. Then the node asks the lead to be rid of it.

    void renew_lease();
  };

  // Tickets count up from the one after `last`.
  explicit PreparedParts(Ticket last = 0) : first_(last + 1) {}

  Part& add(Ticket ticket, const Change& change);
  void add_dormant(LoggedChange logged);
  Part* find(Ticket ticket);
  Part take(Ticket ticket);
  std::vector<Ticket> unanswered() const;

  std::uint64_t bytes() const { return bytes_; }
  // See has_room_among().
  bool has_room_for(const Change& change, std::uint64_t limit, std::uint32_t ranks) const;
  // The lowest ticket of this incarnation that is held, or else the one after `last`.
  Ticket oldest(Ticket last) const;

  // Counts one heartbeat, and gives the parts whose lease has run out.
  std::vector<Ticket> beat();
  void expire_all();

  // The lead says that no decision after that version names the part.
  void mark_void(Ticket ticket, Version after);
  // The void parts that can be freed at this version.
  std::vector<Ticket> void_at(Version version) const;

 private:
  Ticket first_;
  std::map<Ticket, Part> parts_;
  std::map<Ticket, Version> void_;  // See mark_void().
  std::uint64_t bytes_ = 0;
};

}  // namespace embank
