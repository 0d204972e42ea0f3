#pragma once

#include "actors/cluster/peer_messages.h"
#include "actors/cluster/replication_buffer.h"
#include "actors/commit/ticket_book.h"

namespace embank {

// The lead's view of its members: who is there, whether its state fits the lead's, and what it has
// still to be told. It has no thread, clock or socket.
class Membership {
 public:
  // A member is sent no more decisions than this beyond what it has logged.
  static constexpr std::size_t kWindow = 4096;

  // How the lead itself stands.
  struct Status {
    NodeIdentity identity;
    std::uint64_t folder_id = 0;
    Version version = 0;
    Version logged = 0;  // Nobody may hear of more.
    Version checkpoint = 0;
    // It has nothing, and has not met all members. Their store may be the one that it has lost.
    bool is_blank = false;
    bool has_logged_changes = false;  // Or may have. To give them up takes consent.
  };

  struct Member {
    Heartbeat heartbeat;  // The latest that was accepted.
    Append::Order order = Append::Order::answer;
    std::string reason;       // For `wait`, `leave` and `lost`.
    bool has_fitted = false;  // In this epoch, so the lead lacks nothing that it had.
    bool is_ahead = false;    // It waits because it has what the lead has lost.
    std::uint64_t nonce = 0;
    std::uint32_t silent_beats = 0;
    Version logged = 0;
    // Decisions after this version are kept for it. It follows `logged` only from where the lead
    // stood as the member came, for until then the member may turn out to have the wrong directory.
    Version needs_after = 0;
    Version came_at = 0;
    Version sent = 0;
    bool owes_share = false;
    bool is_due = false;  // For an append, even one with no decision.
    std::vector<Ticket> voids;
    TicketBook tickets;

    bool is_refused() const {
      return order == Append::Order::leave || order == Append::Order::lost;
    }
  };

  explicit Membership(const StoreSettings& settings);

  // The lead has started or been restored. Every member must join anew.
  void open_epoch(std::uint64_t epoch, ReplicationBuffer backlog);

  // A report of an unknown incarnation is not accepted, and gets this answer instead.
  std::optional<Append> challenge(NodeNumber node, const Heartbeat& heartbeat);
  // False if it was overtaken.
  bool accept(NodeNumber node, Heartbeat heartbeat, const Status& lead);

  void beat();
  void lose(NodeNumber node);

  // Nothing if there is no news for it. The caller adds what concerns checkpoints.
  std::optional<Append> next_append(NodeNumber node, const Status& lead);
  void make_all_due();

  ReplicationBuffer& backlog() { return replication_buffer_; }
  const ReplicationBuffer& backlog() const { return replication_buffer_; }
  // The lead's own entry serves for its tickets alone.
  Member& operator[](NodeNumber node) { return members_.at(node); }
  const Member& operator[](NodeNumber node) const { return members_.at(node); }
  const std::vector<NodeNumber>& others() const { return others_; }

  bool has_joined(NodeNumber node) const;
  // Why it will not join soon. Empty if it has, or may.
  std::string problem_of(NodeNumber node) const;
  // Whether each has joined, or has a problem.
  bool is_settled() const;
  bool all_have_fitted() const;
  // Names those that have not joined, with their problems. Empty if all have.
  std::string absentees() const;
  // One whose state the cluster must go back for.
  std::optional<NodeNumber> straggler() const;
  NodeNumber slowest() const;
  // The version of the newest checkpoint that a member knows of, which the lead may have lost.
  Version newest_checkpoint() const;

 private:
  void judge(Member& member, const Status& lead) const;
  void judge_loss(Member& member, const Status& lead, bool strayed) const;
  bool belongs(const Member& member) const {
    return member.heartbeat.stamp.epoch == epoch_ && member.heartbeat.store != 0;
  }
  std::uint64_t order_id(const Status& lead) const { return derive_key(epoch_, lead.checkpoint); }
  Append append_for(const Member& member, const Heartbeat& heartbeat, Append::Order order);

  const StoreSettings& settings_;
  std::vector<Member> members_;
  std::vector<NodeNumber> others_;
  ReplicationBuffer replication_buffer_;
  std::uint64_t epoch_ = 0;
  std::uint64_t appends_ = 0;
};

}  // namespace embank
