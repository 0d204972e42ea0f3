// What the log's records hold. docs/checkpoint-format.md specifies their bytes.
#pragma once

#include "base/checksum.h"
#include "core/requests/requests.h"

namespace embank {

enum class RecordType : std::uint32_t {
  start = 1,
  change,
  commit,
  discard,
  decision,
  identity,
  abort
};

// The first record of a segment.
struct SegmentStart {
  std::uint64_t store = 0;
  std::uint64_t number = 0;
  std::uint64_t epoch = 0;
  Version version = 0;
  std::uint64_t previous_end = 0;  // Where the records of the segment before this one end.
  bool has_changes = false;        // Or else they are not being logged.
  NodeRank node_rank;
  // By these, a node that does not lead finds its segments: the key of the origin that this one
  // goes on from, and the number of the segment that it continues, or 0.
  std::uint64_t origin = 0;
  std::uint64_t follows = 0;
};

// A change that was prepared. It counts only if a decision in the same segment names
// its ticket.
struct LoggedChange {
  Ticket ticket = 0;
  Change change;
};

using TableSteps = std::vector<std::pair<TableId, Step>>;

// One version, as the lead logs it and tells it to every node.
struct Decision {
  Version version = 0;
  std::vector<ChangeId> changes;  // In rank order.
  TableSteps steps;
  std::vector<PartTicket> parts;         // In rank order, without their seals.
  std::optional<Change> commit_request;  // Unless it is a push.
  std::vector<MovedRows> moved;          // The rows that an alter takes from one node to another.
};

// Which store a node belongs to, and its epochs. A member logs what the lead tells it of them.
struct NodeIdentity {
  std::uint64_t store = 0;
  History history;
};

// A record's body. It refers to the arrays of what it was made from.
struct RecordBody {
  RecordType type = RecordType::start;
  std::string fields;
  std::vector<Bytes> arrays;
};

RecordBody encode(const SegmentStart& start);
RecordBody encode(const LoggedChange& logged);
RecordBody encode(const Decision& decision);
RecordBody encode(const NodeIdentity& identity);
// Says that a change will have no commit, so that a replay need not keep it.
RecordBody encode_discard(Ticket ticket);
// Says that no attempt of a change may be applied, not even one that is still on its way.
RecordBody encode_abort(const ChangeId& id);

// The bytes in which moved rows travel between nodes. Decoding throws invalid_argument.
std::string encode_moved(const std::vector<MovedRows>& moved);
std::vector<MovedRows> decode_moved(const Array<const std::byte>& body);

// No decision on this change alone has a larger body on the node that holds all of it, and no
// decision on several has more than their sum.
std::size_t decision_bytes_for(const Change& change);

// These throw invalid_argument. Arrays share the body's memory.
SegmentStart decode_start(const Array<const std::byte>& body);
LoggedChange decode_change(const Array<const std::byte>& body);
Decision decode_decision(const Array<const std::byte>& body);
NodeIdentity decode_identity(const Array<const std::byte>& body);
Ticket decode_discard(const Array<const std::byte>& body);
ChangeId decode_abort(const Array<const std::byte>& body);
// What a node that is alone logged in the first release. It has only a version, parts and steps.
Decision decode_commit(const Array<const std::byte>& body);

// Finishes a decision that was read from the log or from a peer. Throws invalid_argument if no lead
// can have made it.
Decision checked(Decision decision);

}  // namespace embank
