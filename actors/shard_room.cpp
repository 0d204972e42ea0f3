#include "actors/shard_room.h"

#include "storage/retention.h"

namespace embank {
namespace {

using Need = MemoryBudget::Need;

Growth operator+(Growth one, Growth other) {
  return {one.rows + other.rows, one.pending + other.pending};
}

// This waits for a GPU.
std::size_t count_stored(RowStore& rows, const Batch& batch) {
  const auto ids = Array<Id>::uninitialized(batch.size());
  std::size_t found = 0;
  rows.select(batch, 0, {}, {ids.data(), {}, &found});
  if (const std::optional<Error> failure = wait_for(rows)) throw Error(*failure);
  return found;
}

Error limit_is_reached(MemoryStatus memory, Growth growth) {
  return {ErrorKind::out_of_capacity,
          concat("the node's memory limit of ", format_bytes(memory.limit), " leaves no room for ",
                 growth.rows > 0 ? concat(growth.rows, " new rows")
                                 : concat(growth.pending, " new counts"),
                 ": its tables hold ", format_bytes(memory.used),
                 ". Remove rows, drop a table, or raise memory under [[node]]")};
}

}  // namespace

ShardRoom::~ShardRoom() {
  if (budget_) budget_->change(share_, {}, Need::fact);
}

// Looking the ids up costs time, so at first they all count as new. Unused places cost no memory.
void ShardRoom::claim(RowStore& rows, const StageTask& task, const std::vector<Piece>& pieces) {
  if (task.kind == ChangeKind::remove) return;
  std::size_t ids = 0;
  for (const Piece& piece : pieces) ids += piece.share.ids.size();
  if (!try_claim(rows, task.ticket, {ids, ids, {ids}},
                 task.is_committed ? Need::fact : Need::guess))
    return;
  while (true) {
    const Claim exact = exact_claim(rows, task.kind, pieces);
    const Need need = task.is_committed       ? Need::fact
                      : exact.growth.rows > 0 ? Need::rows
                                              : Need::counts;
    const std::optional<Error> refusal = try_claim(rows, task.ticket, exact, need);
    if (!refusal) return;
    // A refused push takes no step, so nothing else would free the rows that have expired.
    Retention* const retention = rows.retention();
    if (retention == nullptr || !retention->sweep(2 * ids)) throw Error(*refusal);
    report(rows);
  }
}

ShardRoom::Claim ShardRoom::exact_claim(RowStore& rows, ChangeKind kind,
                                        const std::vector<Piece>& pieces) {
  Claim claim;
  for (const Piece& piece : pieces) {
    const Batch batch = piece.batch();
    Retention::Forecast more;
    if (Retention* const retention = rows.retention()) {
      retention->drop_expired(batch.ids);
      more = retention->forecast(batch, kind);
    } else {
      more.absent = more.growth.rows = batch.size() - count_stored(rows, batch);
    }
    claim = {claim.ids + batch.size(), claim.places + more.absent, claim.growth + more.growth};
  }
  return claim;
}

std::optional<Error> ShardRoom::try_claim(RowStore& rows, Ticket ticket, const Claim& claim,
                                          Need need) {
  const Growth growth = growth_ + claim.growth;
  if (budget_ && !budget_->change(share_, rows.footprint(growth), need)) {
    return limit_is_reached(budget_->status(), claim.growth);
  }
  std::optional<Error> refusal = failure_of([&] {
    if (claim.places > 0) rows.reserve(places_ + claim.places);
    claims_[ticket] = claim;
    places_ += claim.places;
    growth_ = growth;
  });
  if (refusal) report(rows);
  return refusal;
}

void ShardRoom::release(const RowStore& rows, Ticket ticket) {
  if (const auto claim = claims_.extract(ticket)) {
    places_ -= claim.mapped().places;
    growth_.rows -= claim.mapped().growth.rows;
    growth_.pending -= claim.mapped().growth.pending;
  }
  report(rows);
}

void ShardRoom::release_all(const RowStore& rows) {
  claims_.clear();
  places_ = 0;
  growth_ = {};
  report(rows);
}

// The places that they free stand behind this, so nothing need be reserved.
void ShardRoom::note_leaving(std::size_t ids) {
  for (auto& [ticket, claim] : claims_) {
    const std::size_t more = std::min(ids, claim.ids - claim.places);
    claim.places += more;
    places_ += more;
  }
}

void ShardRoom::report(const RowStore& rows) {
  if (budget_) budget_->change(share_, rows.footprint(growth_), Need::fact);
}

}  // namespace embank
