#pragma once

#include "actors/commit/prepared_parts.h"
#include "actors/commit/ticket_book.h"
#include "actors/durability/wal_client.h"

namespace embank {

// This node's side of the two-phase commit. It prepares the node's part of a change, which is to
// have the shards check it and reserve room for it while the log writes it. It then holds the part
// under a ticket, until the lead decides to commit it or says that it never will.
class Participant {
 public:
  Participant(const NodeState& node, ShardSet& shards, WalClient& wal)
      : node_(node), shards_(shards), wal_(wal) {}

  // Forgets all parts, and holds those that the log had left undecided.
  void open_epoch(std::vector<LoggedChange> undecided);

  Ticket new_ticket() { return ++last_ticket_; }
  // `plan` is the change's, under that ticket. `on_vote` runs once, possibly before this returns.
  // The part is then held whatever the vote, until apply() or discard().
  void prepare(Ticket ticket, Change change, ChangePlan plan, std::shared_ptr<CallState> call,
               OnVote on_vote);
  // For a part that a client has routed here. The call is answered with a sealed ticket.
  void prepare_for_client(const CallPtr<Change>& call, std::optional<Error> full_log);
  void on_prepared(const Prepared& prepared);

  // Votes against the parts that are still being prepared: all, or those that a stalled log has
  // kept past their deadline.
  void refuse_unanswered(const Error& reason);
  void refuse_for_restore();
  void refuse_overdue();

  // Logs the decision, and has the shards apply this node's parts of it, which must be held.
  void apply(const Commit& commit, const std::shared_ptr<const Decision>& decision);
  void discard(Ticket ticket);
  // Whether the part is held. One from before a restart is given to its shards now.
  bool revive(Ticket ticket);

  // Gives the client's part a new lease. The error says that it is gone, or that others need its
  // room.
  std::optional<Error> renew(const PartTicket& ticket, bool others_wait);
  bool has_room_for(const Change& part) const;
  std::uint64_t bytes() const { return parts_.bytes(); }

  // The role reads the parts' leases here, to tell the lead of them.
  PreparedParts& parts() { return parts_; }
  Ticket oldest_ticket() const { return parts_.oldest(last_ticket_); }

 private:
  void vote(PreparedParts::Part& part);
  std::uint64_t seal(Ticket ticket, std::uint64_t digest) const;

  const NodeState& node_;
  ShardSet& shards_;
  WalClient& wal_;
  PreparedParts parts_;
  Ticket last_ticket_ = 0;
};

}  // namespace embank
