#include "actors/shard/reservations.h"

#include "actors/shard/gradients.h"

namespace embank {
namespace {

using Need = MemoryBudget::Need;

Growth operator+(Growth one, Growth other) {
  return {one.rows + other.rows, one.pending + other.pending};
}

Growth operator-(Growth one, Growth other) {
  return {one.rows - std::min(one.rows, other.rows),
          one.pending - std::min(one.pending, other.pending)};
}

// This waits for a GPU.
std::size_t count_absent(RowStore& rows, const Batch& batch) {
  const auto ids = Array<Id>::uninitialized(batch.size());
  std::size_t found = 0;
  rows.select(batch, 0, {}, {ids.data(), {}, &found});
  finish_work(rows);
  return batch.size() - found;
}

// Pieces on a GPU have no duplicates, and no retention.
Forecast forecast(RowStore& rows, ChangeKind kind, std::vector<Piece> pieces) {
  std::size_t absent = 0;
  std::erase_if(pieces, [&](const Piece& piece) {
    if (piece.device) absent += count_absent(rows, piece.batch());
    return piece.device.has_value();
  });
  const Distinct distinct = distinct_ids(pieces);
  if (Retention* const retention = rows.retention()) {
    retention->drop_expired(distinct.ids);
    const Piece all{.routed = {distinct.ids}, .counts = sum_counts(pieces, distinct)};
    return retention->forecast(all.batch(), kind);
  }
  if (!distinct.ids.empty()) absent += count_absent(rows, {{distinct.ids}});
  return {absent, Growth{absent}, Growth{absent}};
}

Error limit_is_reached(MemoryStatus memory, Growth growth) {
  const bool for_rows = growth.rows > 0;
  return {
      ErrorKind::out_of_capacity,
      concat("the node's memory limit of ", format_bytes(memory.limit), " leaves no room for ",
             for_rows ? concat(growth.rows, " new rows") : concat(growth.pending, " new counts"),
             ": its tables hold ", format_bytes(memory.used),
             ". Remove rows, drop a table, or raise memory under [[node]]",
             for_rows ? "" : ". A lower max_pending would bound the counts")};
}

}  // namespace

Reservations::~Reservations() {
  for (const auto& each : claims_) drop(each.second);
}

void Reservations::claim(RowStore& rows, const PrepareTask& task,
                         const std::vector<Piece>& pieces) {
  if (task.kind == ChangeKind::remove) return;
  // Assigned pending ids need the room that a push with their counts would.
  const bool only_counts = std::ranges::all_of(pieces, &Piece::has_pending_ids);
  Claim claim{only_counts ? ChangeKind::push : task.kind, pieces};
  for (const Piece& piece : pieces) claim.ids += piece.routed.ids.size();
  if (claim_by_estimate(rows, task.ticket, claim, task.is_committed)) return;
  while (const std::optional<Error> refusal =
             claim_exactly(rows, task.ticket, claim, task.is_committed)) {
    // A refused push takes no step, so nothing else would free the rows that have expired.
    Retention* const retention = rows.retention();
    if (retention == nullptr || !retention->sweep(2 * claim.ids)) throw Error(*refusal);
  }
}

// Looking the ids up costs time, so all count as new. Reserved rows take no memory until written.
bool Reservations::claim_by_estimate(RowStore& rows, Ticket ticket, Claim claim,
                                     bool is_committed) {
  if (budget_ && !is_committed) {
    const Footprint before = rows.footprint({reserved_rows_});
    const Footprint after = rows.footprint({reserved_rows_ + claim.ids});
    claim.estimated_bytes = std::max(after.used - before.used, after.held - before.held);
    if (!budget_->begin_estimate(claim.estimated_bytes)) return false;
  }
  claim.reserved_rows = claim.ids;
  if (!reserve(rows, ticket, claim)) return true;
  if (budget_) budget_->end_estimate(claim.estimated_bytes);
  return false;
}

std::optional<Error> Reservations::claim_exactly(RowStore& rows, Ticket ticket, Claim claim,
                                                 bool is_committed) {
  const Forecast own = forecast_with_others(rows, claim);
  report(rows);
  claim.reserved_rows = own.absent;
  claim.growth = own.peak;
  if (budget_) {
    // Evicted rows offset new ones, so that a full table with a cap can go on training. Only a very
    // large change is charged for the moment in which both the old and the new rows are there.
    const std::uint64_t passing =
        rows.footprint(own.peak - own.lasting).used - rows.footprint({}).used;
    if (passing <= budget_->slack()) claim.growth = own.lasting;
    const Need need = is_committed            ? Need::forced
                      : claim.growth.rows > 0 ? Need::rows
                                              : Need::counts;
    if (!charge_->set(rows.footprint(growth_ + claim.growth), need)) {
      return limit_is_reached(budget_->status(), claim.growth);
    }
  }
  std::optional<Error> refusal = reserve(rows, ticket, claim);
  if (refusal) report(rows);
  return refusal;
}

// Forecasts what a change adds to those already prepared. The ranks of a round often bring the same
// new ids, and an id may be admitted only by their pushes together.
Forecast Reservations::forecast_with_others(RowStore& rows, const Claim& claim) const {
  constexpr std::size_t kMostOthers = 64;
  const Forecast alone = forecast(rows, claim.kind, claim.pieces);
  std::vector<Piece> pieces;
  for (const auto& [ticket, other] : claims_) {
    if (other.kind != claim.kind || pieces.size() >= kMostOthers) continue;
    pieces.insert(pieces.end(), other.pieces.begin(), other.pieces.end());
  }
  if (pieces.empty() || alone.absent == 0) return alone;
  const Forecast without = forecast(rows, claim.kind, pieces);
  pieces.insert(pieces.end(), claim.pieces.begin(), claim.pieces.end());
  const Forecast with = forecast(rows, claim.kind, pieces);
  return {alone.absent, with.peak - without.peak, with.lasting - without.lasting};
}

std::optional<Error> Reservations::reserve(RowStore& rows, Ticket ticket, const Claim& claim) {
  return failure_of([&] {
    if (claim.reserved_rows > 0) rows.reserve(reserved_rows_ + claim.reserved_rows);
    claims_[ticket] = claim;
    reserved_rows_ += claim.reserved_rows;
    growth_ = growth_ + claim.growth;
  });
}

void Reservations::drop(const Claim& claim) {
  reserved_rows_ -= claim.reserved_rows;
  growth_ = growth_ - claim.growth;
  if (budget_) budget_->end_estimate(claim.estimated_bytes);
}

void Reservations::release(const RowStore& rows, Ticket ticket) {
  if (const auto claim = claims_.extract(ticket)) drop(claim.mapped());
  report(rows);
}

void Reservations::release_all(const RowStore& rows) {
  for (const auto& each : claims_) drop(each.second);
  claims_.clear();
  report(rows);
}

// Each removed row frees a row index for the claim to take, so no more need be reserved.
void Reservations::note_removed(std::size_t ids) {
  for (auto& [ticket, claim] : claims_) {
    const std::size_t more = std::min(ids, claim.ids - claim.reserved_rows);
    claim.reserved_rows += more;
    reserved_rows_ += more;
  }
}

void Reservations::report(const RowStore& rows) {
  if (budget_) charge_->set(rows.footprint(growth_));
}

}  // namespace embank
