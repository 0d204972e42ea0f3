#pragma once

#include <set>

#include "actors/commit/change_plan.h"

namespace embank {

// The parts of changes that a node of a cluster holds, until the lead commits them or says that it
// never will.
class PreparedParts {
 public:
  struct Part {
    CallPtr<Change> call;  // Until it is answered.
    std::uint64_t digest = 0;
    std::vector<ShardName> shards;
    std::size_t unanswered = 0;
    std::optional<Error> refusal;
    // One from before a restart, which is on no shard yet.
    std::optional<Change> dormant;
    std::uint64_t bytes = 0;
    std::uint64_t beats_left = 0;  // Then the node asks to be rid of it.
    std::optional<Version> void_after;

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
  // The parts may come to `limit`, and beyond it the largest may be there once for each rank. So a
  // part of any size gets in, small ones pass beside it, and a sync round can always fill.
  bool has_room_for(const Change& change, std::uint64_t limit, std::uint32_t ranks) const;
  // Of this incarnation's, which go up to `last`.
  Ticket oldest(Ticket last) const;

  // Gives those whose time is up.
  std::vector<Ticket> beat();
  void expire_all();

  void mark_void(Ticket ticket, Version after);
  // Those that can be freed at this version.
  std::vector<Ticket> void_at(Version version) const;

 private:
  Ticket first_;
  std::map<Ticket, Part> parts_;
  std::set<Ticket> void_;
  std::uint64_t bytes_ = 0;
};

}  // namespace embank
