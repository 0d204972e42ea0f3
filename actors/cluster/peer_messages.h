// The messages between the lead and its members, as plain values, and their coding.
// schemas/peer.capnp says what the fields mean. The functions are safe for many threads.
#pragma once

#include "actors/shard/rewrite.h"
#include "storage/checkpoint/manifest.h"
#include "storage/wal/log_records.h"

namespace embank {

inline constexpr auto kHeartbeat = std::chrono::milliseconds(250);

// Silence is counted in heartbeats and not in seconds, so a node that was frozen blames no other.
inline constexpr std::uint32_t kBeatsUntilDown = std::chrono::seconds(5) / kHeartbeat;

// Moved rows can take longer than a heartbeat to arrive, so only every so many messages repeat
// them.
inline constexpr std::uint32_t kMessagesPerRepeat = 8;

struct NodeFiles {
  std::uint64_t checkpoint = 0;
  NodeNumber node = 0;
  std::string failure;
  bool disk_full = false;
  std::vector<std::vector<StoredShard>> tables;
  std::vector<FileRecord> dense;
};

struct MemberVote {
  std::uint64_t request = 0;
  RewriteVote vote;
};

struct RewriteRequest {
  std::uint64_t id = 0;
  Version version = 0;
  bool owed = true;
  std::optional<Change> commit_request;
  std::vector<MovedRows> moved;
};

struct Heartbeat {
  std::uint64_t incarnation = 0;
  std::uint64_t serial = 0;
  std::uint64_t nonce = 0;
  std::uint64_t store = 0;
  std::uint64_t folder_id = 0;
  Stamp stamp;
  std::uint64_t made_in = 0;
  std::uint64_t last_restore = 0;
  Version logged = 0;
  Version checkpoint = 0;
  std::uint64_t reloaded_for = 0;
  bool loading = false;
  bool lost_part = false;
  bool missed_append = false;
  bool accepts_loss = false;
  bool log_is_lost = false;
  bool leaving = false;
  std::string failure;
  Ticket oldest_ticket = 0;
  std::vector<Ticket> expired;
  std::uint64_t published = 0;
  std::uint64_t log_bytes = 0;
  std::uint64_t progress = 0;
  std::optional<NodeFiles> share;  // The schema's `files`.
  std::optional<MemberVote> vote;
};

struct Marker {
  std::uint64_t checkpoint = 0;
  Version version = 0;
  std::optional<Version> parent;
  bool owed = true;
};

struct Append {
  // These have the schema's numbers.
  enum class Order : std::uint8_t { answer, wait, reload, leave, lost, follow };

  std::uint64_t incarnation = 0;
  std::uint64_t epoch = 0;
  std::uint64_t serial = 0;
  std::uint64_t heard = 0;
  std::uint64_t nonce = 0;
  Order order = Order::answer;
  std::uint64_t order_id = 0;
  std::string reason;
  std::optional<NodeIdentity> identity;
  Version after = 0;
  std::vector<std::shared_ptr<const Decision>> decisions;
  Version void_after = 0;
  std::vector<Ticket> voids;
  std::optional<Marker> marker;
  std::uint64_t published = 0;
  bool keeps_log = false;
  std::string checkpoint_error;
  bool may_leave = false;
  std::optional<RewriteRequest> rewrite;
};

std::string encode(const Heartbeat& heartbeat);
// Of each decision's parts, only those on node `to` are written.
std::string encode(const Append& append, NodeNumber to);

// These are safe on any bytes. They throw invalid_argument if the message is malformed, or has
// something from a later release that must not be ignored.
Heartbeat decode_heartbeat(const std::string& bytes);
Append decode_append(const std::string& bytes);

// The handshake: the protocol version, and the settings that all nodes must agree on.
std::string terms_of(const StoreSettings& settings);
// The reason to refuse a member, or an empty string. `of_member` may be any bytes.
std::string difference_in_terms(const std::string& of_lead, const std::string& of_member);

}  // namespace embank
