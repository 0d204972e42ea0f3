// Cuts a call that is too large for one message into several. Nothing is copied.
#pragma once

#include "core/model/requests.h"

namespace embank {

// The parts of a change, or of a dense reply, that one message carries.
struct MessageParts {
  std::vector<TablePart> tables;
  std::vector<DensePart> dense;
};

// At least one message. Each table part must have its sizes right.
std::vector<MessageParts> split_parts(std::span<const TablePart> tables,
                                      std::span<const DensePart> dense, std::size_t max_bytes);

// Ids [first, first + count) of part number `part` of a read.
struct ReadSlice {
  std::size_t part = 0;
  std::size_t first = 0;
  std::size_t count = 0;
};

// At least one message. Both its request and its reply fit.
std::vector<std::vector<ReadSlice>> split_read(const Read& read, std::size_t max_bytes);

}  // namespace embank
