// A table's spec, reduced to the plain numbers that kernels take by value.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "embank/spec.h"

namespace embank {

inline constexpr std::size_t kMaxSlots = 3;

// An initial value is `offset + scale * draw`, kept within [lowest, highest].
struct InitialRule {
  enum class Draw : std::uint8_t { none, uniform, normal, truncated_normal };

  Draw draw = Draw::none;
  float offset = 0;
  float scale = 0;
  float lowest = 0;
  float highest = 0;
  std::uint64_t key = 0;
};

// A record is a row in its dtype, padded to four bytes, and then its slots in float32.
struct RowFormat {
  std::uint32_t dim = 0;
  DType dtype = DType::float32;
  std::uint32_t row_bytes = 0;
  std::uint32_t record_bytes = 0;
  std::uint32_t slots = 0;
  std::uint32_t slot_width = 0;
  InitialRule initial_row;
  std::array<InitialRule, kMaxSlots> initial_slots;
};

// The spec must have its defaults filled in.
RowFormat row_format(const TableSpec& spec);

// The optimizer's slots, in the order in which a record stores them.
std::vector<std::string> slot_names(const Optimizer& optimizer);

// How many slots keep their values when a table goes from one optimizer to another. Within a kind
// of optimizer, the slots that only some options have come last.
std::size_t count_kept_slots(const Optimizer& from, const Optimizer& to);

// Whether records need no rewriting to go from one format to the other.
inline bool keeps_records(const RowFormat& from, const RowFormat& to, std::size_t kept_slots) {
  return from.dtype == to.dtype && from.slots == kept_slots && to.slots == kept_slots;
}

std::uint64_t slot_width(const Optimizer& optimizer, std::uint64_t dim);

InitialRule initial_slot_rule(const Optimizer& optimizer, std::size_t slot, std::uint64_t seed);

// Numbers of this magnitude or more do not round to a finite value of the dtype.
float overflow_threshold(DType dtype);

}  // namespace embank
