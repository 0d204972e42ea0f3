#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "core/training/held_changes.h"

namespace embank {

// Bounds the pushes that name a round, from their arrival until their reply. They cannot count in
// the FlightBudget, where they would keep out the ranks that they wait for. Thread-safe.
class RoundBudget {
 public:
  // `ranks` is grads_to_wait.
  RoundBudget(std::uint64_t limit, std::uint32_t ranks) : limit_(limit), ranks_(ranks) {}

  std::uint64_t used() const { return used_; }

  // The push counts for as long as the result lives. That is null if there is no room.
  std::shared_ptr<const void> admit(const HeldChange& push) {
    std::unique_lock lock(mutex_);
    if (!has_room_among(held_, used_.load(), push, limit_, ranks_)) return nullptr;
    const auto entry = held_.emplace(++admitted_, push).first;
    used_ += push.bytes;
    lock.unlock();
    return {this, [this, entry](const void*) {
              const std::lock_guard ending(mutex_);
              used_ -= entry->second.bytes;
              held_.erase(entry);
            }};
  }

 private:
  std::uint64_t limit_;
  std::uint32_t ranks_;
  std::mutex mutex_;
  std::map<std::uint64_t, HeldChange> held_;
  std::uint64_t admitted_ = 0;
  std::atomic<std::uint64_t> used_ = 0;
};

}  // namespace embank
