// Cuts a call that is too large for one message into several. Nothing is copied.
#pragma once

#include "core/requests/requests.h"

namespace embank {

// The parts of a change, or of a dense reply, that one message carries.
struct MessageParts {
  std::vector<TablePart> tables;
  std::vector<DensePart> dense;
};

// Gives at least one message. The sizes of each table part must have been checked.
std::vector<MessageParts> split_parts(std::span<const TablePart> tables,
                                      std::span<const DensePart> dense, std::size_t max_bytes);

// Ids [first, first + count) of part number `part` of a read.
struct ReadSlice {
  std::size_t part = 0;
  std::size_t first = 0;
  std::size_t count = 0;
};

// Gives at least one message. Both the request and the reply of each fit `max_bytes`.
std::vector<std::vector<ReadSlice>> split_read(const Read& read, std::size_t max_bytes);

}  // namespace embank
