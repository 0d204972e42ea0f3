#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/assert.h"
#include "node/dispatch/traffic.h"

namespace embank {

// Callbacks that wait for an event. Its owner does the locking.
class WaitList {
 public:
  // Dropping the result cancels the wait. The callback must not use this list.
  [[nodiscard]] std::shared_ptr<const void> add(std::function<void()> wake) {
    auto waiter = std::make_shared<std::function<void()>>(std::move(wake));
    waiters_.push_back(waiter);
    return waiter;
  }

  void wake_all() {
    for (const auto& waiter : waiters_) {
      if (const auto wake = waiter.lock()) (*wake)();
    }
    waiters_.clear();
  }

  bool has_waiters() {
    std::erase_if(waiters_, [](const auto& waiter) { return waiter.expired(); });
    return !waiters_.empty();
  }

 private:
  std::vector<std::weak_ptr<std::function<void()>>> waiters_;
};

// Enforces max_bytes_in_flight on the memory that all connections hold together: messages on their
// way, calls in progress and unwritten replies. Once it is used up, one favoured connection at a
// time may go on, or those that each hold half a message would wait for each other. Thread-safe.
class FlightBudget {
 public:
  // Every connection may hold this much, however much the others do.
  static constexpr std::uint64_t kAllowance = std::uint64_t{256} << 10;

  // What one connection holds. It must be empty when it is destroyed. For one thread.
  class Account {
   public:
    explicit Account(FlightBudget& budget) : budget_(budget) {}
    Account(const Account&) = delete;
    Account& operator=(const Account&) = delete;
    ~Account() { give_back(0); }

    std::uint64_t bytes() const { return bytes_; }

    bool may_grow() {
      const std::lock_guard lock(budget_.mutex_);
      asked_at_ = budget_.changes_;
      return budget_.admits(this);
    }

    // After may_grow() said no: `wake` runs, on any thread, when it is worth asking again. That may
    // be so already. Dropping the result cancels the wait.
    [[nodiscard]] std::shared_ptr<const void> on_change(std::function<void()> wake) {
      const std::lock_guard lock(budget_.mutex_);
      if (asked_at_ == budget_.changes_) return budget_.on_change_.add(std::move(wake));
      wake();
      return nullptr;
    }

    void take(std::uint64_t bytes) {
      const std::lock_guard lock(budget_.mutex_);
      bytes_ += bytes;
      budget_.used_ += bytes;
      budget_.gauge_.add(bytes);
    }

    void give_back(std::uint64_t bytes) {
      EMBANK_ASSERT(bytes <= bytes_);
      const std::lock_guard lock(budget_.mutex_);
      bytes_ -= bytes;
      budget_.used_ -= bytes;
      budget_.gauge_.subtract(bytes);
      const bool ends_favour = bytes_ <= kAllowance && budget_.favoured_ == this;
      if (!ends_favour && budget_.used_ >= budget_.limit_) return;
      budget_.favoured_ = nullptr;
      budget_.note_change();
    }

   private:
    FlightBudget& budget_;
    std::uint64_t bytes_ = 0;
    std::uint64_t asked_at_ = 0;  // The budget's count of changes, at the last may_grow().
  };

  // `gauge` follows what the accounts hold.
  FlightBudget(std::uint64_t limit, Tally<>& gauge) : limit_(limit), gauge_(gauge) {}

  std::uint64_t limit() const { return limit_; }
  std::uint64_t used() const { return used_; }

  // Whether anybody was turned away since this was last asked, or still waits.
  bool was_short() {
    const std::lock_guard lock(mutex_);
    const bool has_waiters = on_change_.has_waiters();
    return std::exchange(was_short_, false) || has_waiters;
  }

  // An orphan is a call whose caller has gone while the store still holds it, as in the queue of a
  // slow disk. It counts until it is done, or a client could pile them up by connecting again.
  void add_orphan(std::shared_ptr<const std::atomic<bool>> is_done, std::uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    orphans_.push_back({std::move(is_done), bytes});
    orphaned_ += bytes;
    used_ += bytes;
  }

  // Call it about twice a second.
  void release_finished_orphans() {
    const std::lock_guard lock(mutex_);
    const auto release = [this](const Orphan& orphan) {
      if (!*orphan.is_done) return false;
      orphaned_ -= orphan.bytes;
      used_ -= orphan.bytes;
      return true;
    };
    if (std::erase_if(orphans_, release) > 0) note_change();
  }

  // While this holds, no connection may go beyond the limit, and no further change is taken.
  bool is_full_of_orphans() const { return orphaned_ >= limit_ / 2 && used_ >= limit_; }

 private:
  struct Orphan {
    std::shared_ptr<const std::atomic<bool>> is_done;
    std::uint64_t bytes = 0;
  };

  bool admits(const Account* holder) {
    if (used_ >= limit_ && favoured_ == nullptr && !is_full_of_orphans()) favoured_ = holder;
    const bool is_admitted = used_ < limit_ || favoured_ == holder;
    was_short_ = was_short_ || !is_admitted;
    return is_admitted;
  }

  void note_change() {
    ++changes_;
    on_change_.wake_all();
  }

  std::uint64_t limit_;
  Tally<>& gauge_;
  std::mutex mutex_;  // It guards all below. The atomic ones may also be read without it.
  std::uint64_t changes_ = 0;
  std::atomic<std::uint64_t> used_ = 0;
  std::vector<Orphan> orphans_;
  std::atomic<std::uint64_t> orphaned_ = 0;
  const Account* favoured_ = nullptr;
  bool was_short_ = false;
  WaitList on_change_;
};

}  // namespace embank
