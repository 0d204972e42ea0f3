#pragma once

#include "actors/cluster/peer_messages.h"
#include "actors/cluster/replication_buffer.h"
#include "actors/commit/ticket_book.h"

namespace embank {

// The lead's view of the other nodes, its members: who is there, whether its state fits the lead's,
// which of its tickets are good, and which decisions it has still to be sent. In a cluster of one
// there are no members, and every question about all of them is answered at once.
class Membership {
 public:
  // A member is sent no more decisions than this beyond what it has logged.
  static constexpr std::size_t kWindow = 4096;

  // The lead's own state, against which a member's is judged.
  struct Status {
    const NodeIdentity& identity;
    std::uint64_t folder_id = 0;
    Version version = 0;
    Version logged = 0;  // No member may hear of a later version.
    Version checkpoint = 0;
    // The lead is empty and has not met all members, so it may have lost the store that they have.
    bool is_blank = false;
    bool has_logged_changes = false;  // Its log may hold changes, which only consent can give up.
  };

  struct Member {
    Heartbeat heartbeat;  // The latest that was accepted.
    Append::Order order = Append::Order::answer;
    std::string reason;       // For `wait`, `leave` and `lost`.
    bool has_fitted = false;  // It has joined in this epoch, so it had nothing that the lead lacks.
    bool is_ahead = false;    // It waits because it has what the lead has lost.
    std::uint64_t nonce = 0;
    std::uint32_t silent_beats = 0;
    Version logged = 0;
    // Decisions after this version are kept for it. This rises with `logged` only once that has
    // reached `came_at`, for until then the member may turn out to have the wrong directory.
    Version needs_after = 0;
    Version came_at = 0;        // The lead's version when this incarnation was first heard.
    Version sent = 0;           // The newest decision that it has been sent.
    bool owes_files = false;    // For the running checkpoint.
    bool is_due = false;        // It gets an append, even if there is no decision.
    std::vector<Ticket> voids;  // Parts that it is to be told it may free.
    TicketBook tickets;

    bool is_refused() const {
      return order == Append::Order::leave || order == Append::Order::lost;
    }
  };

  explicit Membership(const StoreSettings& settings);

  // The lead has started or been restored. Every member must join anew.
  void open_epoch(std::uint64_t epoch, std::uint64_t incarnation, ReplicationBuffer decisions);

  // A heartbeat of an unknown incarnation must echo a nonce, to show that it is not an old one. If
  // it does not, this gives the answer that tells the nonce.
  std::optional<Append> challenge(NodeNumber node, const Heartbeat& heartbeat);
  // False if a later heartbeat has overtaken it.
  bool accept(NodeNumber node, Heartbeat heartbeat, const Status& lead);

  void beat();
  // The link to the member has broken.
  void lose(NodeNumber node) { members_.at(node).silent_beats = kBeatsUntilDown; }

  // What to send the member, if there is news for it. The caller adds what concerns checkpoints.
  std::optional<Append> next_append(NodeNumber node, const Status& lead);
  // A checkpoint begins or ends, which every member must hear.
  void await_files(bool awaited);

  // Takes a ticket for a commit request. False if it is not good for a change with this digest.
  bool claim(const PartTicket& part, std::uint64_t digest);
  // The change has its outcome. Unless it was committed, a member is told to free the part.
  void release(const PartTicket& part, bool committed);

  void replicate(std::shared_ptr<const Decision> decision);
  // The decisions that some member has not logged yet.
  const ReplicationBuffer& unreplicated() const { return unreplicated_; }
  // The lead's own entry serves for its tickets alone.
  Member& operator[](NodeNumber node) { return members_.at(node); }
  const Member& operator[](NodeNumber node) const { return members_.at(node); }
  const std::vector<NodeNumber>& others() const { return others_; }

  bool has_joined(NodeNumber node) const;
  // Why the member will not join soon. Empty if it has joined, or may still.
  std::string problem_of(NodeNumber node) const;
  // Whether every member has either joined or a problem, so that none is worth waiting for.
  bool is_settled() const;
  bool all_have_fitted() const;
  // Names those that have not joined, with their problems. Empty if all have.
  std::string absentees() const;
  // A member whose state does not fit the lead's, so that the cluster must go back to a checkpoint.
  std::optional<NodeNumber> straggler() const;
  NodeNumber slowest() const;
  NodeStatus status_of(NodeNumber node) const;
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
  ReplicationBuffer unreplicated_;
  std::uint64_t epoch_ = 0;
  std::uint64_t appends_ = 0;
};

}  // namespace embank
