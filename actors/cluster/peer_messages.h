// What the lead and the other nodes, its members, tell each other. No rows travel here.
//
// Each message states how things stand, and is sent again with every heartbeat. So any of them may
// be lost, repeated or overtaken.
#pragma once

#include "storage/checkpoint/manifest.h"
#include "storage/wal/log_records.h"

namespace embank {

inline constexpr auto kHeartbeat = std::chrono::milliseconds(250);

// Silence is counted in heartbeats, so that a node that was itself frozen blames nobody.
inline constexpr std::uint32_t kBeatsUntilDown = std::chrono::seconds(5) / kHeartbeat;

// The files that a member wrote for a checkpoint.
struct NodeFiles {
  std::uint64_t checkpoint = 0;
  NodeNumber node = 0;
  std::string failure;
  bool disk_full = false;
  std::vector<std::vector<StoredShard>> tables;  // In the manifest's order.
  std::vector<FileRecord> dense;
};

// From a member to the lead.
struct Heartbeat {
  std::uint64_t incarnation = 0;  // New with each start and each reload.
  std::uint64_t serial = 0;
  std::uint64_t nonce = 0;  // From the latest append. It shows that this incarnation is alive now.

  std::uint64_t store = 0;  // 0 if it is empty.
  std::uint64_t folder_id = 0;
  Stamp stamp;
  std::uint64_t made_in = 0;  // The epoch that gave out its version.
  std::uint64_t last_restore = 0;
  Version logged = 0;
  Version checkpoint = 0;          // The newest that it knows to be published.
  std::uint64_t reloaded_for = 0;  // The `order_id` that it last carried out.
  bool loading = false;
  bool lost_part = false;  // A decision names a part that it does not have.
  bool missed_append = false;
  bool accepts_loss = false;  // The cluster may go back for what this node has lost.
  bool log_is_lost = false;   // As it runs, so only a checkpoint can keep its rows.
  bool leaving = false;
  std::string failure;  // Why it serves no more.

  Ticket oldest_ticket = 0;
  std::vector<Ticket> expired;  // It asks to be rid of these parts.

  std::uint64_t published = 0;  // From the latest append.
  std::uint64_t log_bytes = 0;
  std::uint64_t progress = 0;  // Of its share or its reload.
  std::optional<NodeFiles> share;
};

// Write your share of this checkpoint, as you stand at its version.
struct Marker {
  std::uint64_t checkpoint = 0;
  Version version = 0;
  std::optional<Version> parent;  // None for a full one.
  bool owed = true;               // Or else the lead has the share already.
};

// From the lead to a member.
struct Append {
  enum class Order : std::uint8_t {
    answer,  // Report again, with the nonce.
    wait,    // The cluster must go back first.
    reload,  // Load what the folder of checkpoints now says.
    leave,   // You are refused.
    lost,    // You are refused for what you have lost, and only a new start can change that.
    follow,
  };

  std::uint64_t incarnation = 0;  // The member's.
  std::uint64_t epoch = 0;
  std::uint64_t serial = 0;
  std::uint64_t heard = 0;  // The serial of the member's latest report.
  std::uint64_t nonce = 0;
  Order order = Order::answer;
  std::uint64_t order_id = 0;
  std::string reason;

  std::optional<NodeIdentity> identity;  // Until the member has reported this epoch.
  Version after = 0;                     // The version before the decisions.
  std::vector<std::shared_ptr<const Decision>> decisions;
  // No decision after this version names one of these parts.
  Version void_after = 0;
  std::vector<Ticket> voids;

  std::optional<Marker> marker;
  std::uint64_t published = 0;  // The id of this epoch's latest checkpoint.
  bool keeps_log = false;       // That one does not allow a log to be deleted.
  std::string checkpoint_error;
  bool may_leave = false;
};

std::string encode(const Heartbeat& heartbeat);
std::string encode(const Append& append, NodeNumber to);

// These throw invalid_argument.
Heartbeat decode_heartbeat(const std::string& bytes);
Append decode_append(const std::string& bytes);

// What all nodes of a cluster must agree on, the version of these messages included.
std::string terms_of(const StoreSettings& settings);
// Empty if there is none.
std::string difference_in_terms(const std::string& of_lead, const std::string& of_member);

}  // namespace embank
