#pragma once

#include <mutex>

#include "storage/rows/row_store.h"

namespace embank {

// The host memory that the shards of one node share. Safe for many threads.
class MemoryBudget {
 public:
  enum class Need : std::uint8_t {
    forced,  // Memory that is taken in any case, so this is never refused.
    rows,
    counts,  // Memory for the counts of pending ids alone, which may use the slack.
  };

  explicit MemoryBudget(std::uint64_t limit) : limit_(limit) {}

  MemoryStatus status() const {
    const std::lock_guard lock(mutex_);
    return {limit_, total_.held};
  }

  // Rows stop this far short of the limit. So removing some rows makes room at once, even if the
  // new ones fall into other shards.
  std::uint64_t slack() const { return limit_ / 16; }

  // Changes a shard's `share` to `wanted`, or returns false.
  bool change(Footprint& charged, Footprint wanted, Need need) {
    const std::lock_guard lock(mutex_);
    const Footprint total{total_.used - charged.used + wanted.used,
                          total_.held - charged.held + wanted.held};
    const bool fits =
        total.held <= limit_ && (need == Need::counts || total.used <= limit_ - slack());
    if (need != Need::forced && wanted.held > charged.held && !fits) return false;
    total_ = total;
    charged = wanted;
    return true;
  }

  // Admits a change by an upper bound, which is probably far too high. Estimates never block other
  // changes: together they stay within the slack, and they are granted only well below the limit.
  bool begin_estimate(std::uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (estimated_ + bytes > slack() || total_.held > limit_ - 2 * slack()) return false;
    estimated_ += bytes;
    return true;
  }

  void end_estimate(std::uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    estimated_ -= bytes;
  }

 private:
  std::uint64_t limit_;
  mutable std::mutex mutex_;
  Footprint total_;
  std::uint64_t estimated_ = 0;
};

// A share of a budget, which ends with this object. Used by one thread at a time.
class MemoryCharge {
 public:
  // Without a budget, nothing is refused.
  explicit MemoryCharge(std::shared_ptr<MemoryBudget> budget) : budget_(std::move(budget)) {}
  MemoryCharge(const MemoryCharge&) = delete;
  MemoryCharge& operator=(const MemoryCharge&) = delete;
  ~MemoryCharge() { set({}); }

  // False if it does not fit, and then the share is as it was.
  bool set(Footprint wanted, MemoryBudget::Need need = MemoryBudget::Need::forced) {
    return !budget_ || budget_->change(charged_, wanted, need);
  }

 private:
  std::shared_ptr<MemoryBudget> budget_;
  Footprint charged_;
};

}  // namespace embank
