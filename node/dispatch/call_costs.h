// How much memory a call is charged for, and under which method it is counted.
#pragma once

#include "core/model/requests.h"
#include "node/dispatch/traffic.h"

namespace embank {

// The memory that these parts hold. It includes their bookkeeping, because a small message can have
// very many empty parts.
std::uint64_t held_bytes(std::span<const TablePart> tables, std::span<const DensePart> dense,
                         std::uint64_t message_bytes);

// The most that a call's request and reply hold, as far as is known before it runs.
struct LikelyBytes {
  std::uint64_t operator()(const Read& read) const;
  std::uint64_t operator()(const Change& change) const;
  std::uint64_t operator()(const Describe& describe) const;
  std::uint64_t operator()(const Scan&) const;
  std::uint64_t operator()(const ReadDense&) const;
  std::uint64_t operator()(const ReadCheckpoint& read) const;
  std::uint64_t operator()(const auto&) const { return message_bytes; }

  std::uint64_t message_bytes = 0;  // Of all its messages.
  std::uint64_t widest_row = 0;
  std::uint64_t dense = 0;
  std::uint64_t description = 0;
  std::uint32_t ranks = 1;
};

struct CallCount {
  Traffic::Method method = Traffic::other;
  std::uint64_t ids = 0;
};

CallCount count_of(const Read& read);
CallCount count_of(const Change& change);
inline CallCount count_of(const Scan&) {
  return {Traffic::scan};
}
inline CallCount count_of(const ReadDense&) {
  return {Traffic::pull_dense};
}
CallCount count_of(const auto&) {
  return {};
}

}  // namespace embank
