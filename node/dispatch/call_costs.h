// How much memory a call is charged for, and under which method it is counted.
#pragma once

#include "node/dispatch/backend.h"
#include "node/dispatch/traffic.h"

namespace embank {

// The memory that these parts hold. It includes their bookkeeping, because a small message can have
// very many empty parts.
std::uint64_t held_bytes(std::span<const TablePart> tables, std::span<const DensePart> dense,
                         std::uint64_t message_bytes);

// The most that a call's request and reply hold, as far as is known before it runs. `ranks` is the
// number of pushes in a round.
std::uint64_t likely_bytes(const AnyCall& call, std::uint64_t message_bytes,
                           const ReplySizes& sizes, std::uint32_t ranks, bool is_relayed);

struct CallCount {
  Traffic::Method method = Traffic::other;
  std::uint64_t ids = 0;
};

CallCount count_of(const AnyCall& call);

}  // namespace embank
