#pragma once

#include <map>

#include "actors/shard/memory_budget.h"
#include "actors/shard/tasks.h"
#include "storage/retention/retention.h"

namespace embank {

// What a shard has reserved for its prepared changes, in its row store and in the node's memory
// budget, so that applying a committed change cannot run out of room.
class Reservations {
 public:
  // Without a budget, only the rows can be full.
  explicit Reservations(std::shared_ptr<MemoryBudget> budget)
      : budget_(std::move(budget)), charge_(std::make_shared<MemoryCharge>(budget_)) {}
  Reservations(const Reservations&) = delete;
  Reservations& operator=(const Reservations&) = delete;
  ~Reservations();

  // Throws out_of_capacity, but never for a change whose ids are all stored.
  void claim(RowStore& rows, const PrepareTask& task, const std::vector<Piece>& pieces);
  void release(const RowStore& rows, Ticket ticket);
  void release_all(const RowStore& rows);

  // Call this when stored ids are removed, since a prepared change may have to add them again.
  void note_removed(std::size_t ids);

  // Tells the budget what the rows and the claims take now.
  void report(const RowStore& rows);

  // For a draft, whose rows stay charged to whoever holds this. Once the rows have been taken,
  // disown_charge() lets the shard start from nothing.
  const std::shared_ptr<MemoryCharge>& charge() const { return charge_; }
  void disown_charge() { charge_ = std::make_shared<MemoryCharge>(budget_); }

 private:
  struct Claim {
    ChangeKind kind = ChangeKind::push;
    std::vector<Piece> pieces;
    std::size_t ids = 0;
    std::size_t reserved_rows = 0;  // The rows that it could add, at worst.
    Growth growth;                  // What it is charged for, unless that was estimated.
    std::uint64_t estimated_bytes = 0;
  };

  bool claim_by_estimate(RowStore& rows, Ticket ticket, Claim claim, bool is_committed);
  std::optional<Error> claim_exactly(RowStore& rows, Ticket ticket, Claim claim, bool is_committed);
  Forecast forecast_with_others(RowStore& rows, const Claim& claim) const;
  std::optional<Error> reserve(RowStore& rows, Ticket ticket, const Claim& claim);
  void drop(const Claim& claim);

  std::shared_ptr<MemoryBudget> budget_;
  std::map<Ticket, Claim> claims_;
  std::size_t reserved_rows_ = 0;  // The sums of the claims.
  Growth growth_;
  std::shared_ptr<MemoryCharge> charge_;
};

}  // namespace embank
