#pragma once

#include <mutex>

#include "storage/row_store.h"

namespace embank {

// The host memory that the shards of one node share. Safe for many threads.
class MemoryBudget {
 public:
  enum class Need : std::uint8_t {
    fact,   // It is not asked for, but reported.
    guess,  // It may be far less. Granted only well below the limit, where it crowds nobody out.
    rows,
    counts,  // Of pending ids alone.
  };

  explicit MemoryBudget(std::uint64_t limit) : limit_(limit) {}

  MemoryStatus status() const {
    const std::lock_guard lock(mutex_);
    return {limit_, total_.held};
  }

  // Changes a shard's `share` to `wanted`, or returns false.
  bool change(Footprint& share, Footprint wanted, Need need) {
    const std::lock_guard lock(mutex_);
    const Footprint total{total_.used - share.used + wanted.used,
                          total_.held - share.held + wanted.held};
    if (need != Need::fact && wanted.held > share.held && !allows(total, need)) return false;
    total_ = total;
    share = wanted;
    return true;
  }

 private:
  // Rows stop a little short of the limit. So removing some makes room at once, even if the new
  // ones fall into other shards.
  bool allows(Footprint total, Need need) const {
    if (need == Need::guess) return total.held <= limit_ - limit_ / 8;
    return total.held <= limit_ && (need == Need::counts || total.used <= limit_ - limit_ / 16);
  }

  std::uint64_t limit_;
  mutable std::mutex mutex_;
  Footprint total_;
};

}  // namespace embank
