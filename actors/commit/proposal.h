#pragma once

#include "actors/commit/catalog.h"
#include "core/model/errors.h"

namespace embank {

struct Touch {
  TableRef table;
  StepOptions step;
};

// What the sequencer needs to know of a prepared change. It does not grow with the rows.
struct Proposal {
  Ticket ticket = 0;
  ChangeId id;
  ChangeKind kind = ChangeKind::push;
  Clock::time_point deadline = Clock::time_point::max();
  std::optional<Error> refusal;   // A part was refused, so the change is to be aborted.
  std::optional<Error> unlogged;  // The log has no room: abort it, if it would take a version.
  // A refusal of this attempt alone. Nothing is recorded, so the client can send the change again.
  std::optional<Error> unrecorded;
  std::vector<Touch> touches;
  std::optional<std::uint32_t> rank;  // Its client's.
  std::optional<Round> round;         // The one that a push names.
  std::optional<std::uint64_t> steps;
  std::uint64_t digest = 0;                    // Of an assign's rows, or 0.
  std::shared_ptr<const Operation> operation;  // If it changes tables, or is an init_dense.
  std::vector<DenseShape> dense;
};

// A proposal that has no outcome yet, and the later attempts at the same change.
struct Attempt {
  Proposal proposal;
  std::vector<Ticket> retries;  // They wait for the same outcome.
};

}  // namespace embank
