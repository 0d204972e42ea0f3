// What the log's records hold. docs/checkpoint-format.md specifies their bytes.
#pragma once

#include <map>

#include "core/checksum.h"
#include "core/requests.h"

namespace embank {

enum class RecordType : std::uint32_t { start = 1, change, commit, discard };

// The first record of a segment.
struct SegmentStart {
  std::uint64_t store = 0;
  std::uint64_t number = 0;
  std::uint64_t epoch = 0;
  Version version = 0;
  std::uint64_t previous_end = 0;  // Where the records of the segment before this one end.
  bool has_changes = false;        // Or else they are not being logged.
};

// A change that was staged. It counts only if a commit in the same segment names its ticket.
struct LoggedChange {
  Ticket ticket = 0;
  Change change;
};

struct LoggedCommit {
  Version version = 0;
  std::vector<Ticket> tickets;
  std::map<TableId, Step> steps;
};

// A record's body. It refers to the arrays of what it was made from.
struct RecordBody {
  RecordType type = RecordType::start;
  std::string fields;
  std::vector<Bytes> arrays;
};

RecordBody encode(const SegmentStart& start);
RecordBody encode(const LoggedChange& logged);
RecordBody encode(const LoggedCommit& commit);
// Says that a change will have no commit, so that a replay need not keep it.
RecordBody encode_discard(Ticket ticket);

// No commit of this change alone has a larger body, and no commit of several has more than their
// sum.
std::size_t commit_bytes_for(const Change& change);

// These throw invalid_argument. Arrays share the body's memory.
SegmentStart decode_start(const Array<const std::byte>& body);
LoggedChange decode_change(const Array<const std::byte>& body);
LoggedCommit decode_commit(const Array<const std::byte>& body);
Ticket decode_discard(const Array<const std::byte>& body);

}  // namespace embank
