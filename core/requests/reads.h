// The steps of answering a read that are the same for a store, a follower and an opened checkpoint.
// Each of the three finds its own tables, sets the reply's stamp first, and fills in the rows.
#pragma once

#include <functional>

#include "core/requests/requests.h"

namespace embank {

// The names of all tables, and the dense parameters if there are any.
struct Contents {
  std::vector<std::string> tables;
  std::vector<DenseShape> dense;
  std::uint64_t dense_steps = 0;
};

// Puts the tables and dense parameters that were asked for into the reply. `find` throws not_found.
void describe(const Describe& request, Description& reply,
              const std::function<Contents()>& contents,
              const std::function<TableInfo(const std::string&)>& find);

// Checks the parts of a read, in their order, and allocates their results in the reply.
class ReadAllocator {
 public:
  ReadAllocator(const Read& read, ReadReply& reply);

  // The result stays at its address. Throws if the part does not fit the table, or the reply.
  const ReadResult& add(const ReadPart& part, const TableSpec& spec);

  std::uint64_t bytes() const { return read_.max_reply_bytes - budget_; }

 private:
  const Read& read_;
  ReadReply& reply_;
  std::uint64_t budget_;
};

// A scan walks down a shard's row indices, so it ends even while the table grows. The lower half of
// its cursor is a row index. The upper half is a tag, which changes when rows get new indices.
inline bool is_cursor_stale(const Scan& scan, std::uint32_t tag) {
  return scan.cursor != 0 && scan.cursor >> 32 != tag;
}

// The row indices of a scan's next page, and where the ids that are found there go.
struct ScanPage {
  std::size_t first = 0;
  std::size_t count = 0;
  Id* ids = nullptr;
};

// Allocates the reply's rows for a full page, and sets its cursor. keep_first() trims them later.
ScanPage allocate_page(const Scan& scan, ScanReply& reply, const TableSpec& spec, std::uint32_t tag,
                       std::size_t row_index_end, std::size_t page_bytes);

inline bool wants_values(const ReadDense& request, Version changed_at) {
  return !request.since || changed_at > *request.since;
}

}  // namespace embank
