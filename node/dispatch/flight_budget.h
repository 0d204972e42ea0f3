#pragma once

#include <kj/async.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace embank {

// The memory that all connections hold together: messages on their way, calls in progress and
// replies that are not yet written. Once it is used up, one connection at a time may go on, so that
// those which each hold half a message cannot all wait for each other. For one thread.
class FlightBudget {
 public:
  // Every connection may hold this much, however much the others do.
  static constexpr std::uint64_t kAllowance = std::uint64_t{256} << 10;

  // What one connection holds. It must be empty when it is destroyed.
  class Account {
   public:
    explicit Account(FlightBudget& budget) : budget_(budget) {}
    Account(const Account&) = delete;
    Account& operator=(const Account&) = delete;
    ~Account() { give_back(0); }

    const FlightBudget& budget() const { return budget_; }
    std::uint64_t bytes() const { return bytes_; }

    bool may_grow() { return budget_.admits(this); }

    void take(std::uint64_t bytes) {
      bytes_ += bytes;
      budget_.used_ += bytes;
    }

    void give_back(std::uint64_t bytes) {
      bytes_ -= bytes;
      budget_.used_ -= bytes;
      const bool ends_favour = bytes_ <= kAllowance && budget_.favoured_ == this;
      if (!ends_favour && budget_.used_ >= budget_.limit_) return;
      budget_.favoured_ = nullptr;
      budget_.wake();
    }

   private:
    FlightBudget& budget_;
    std::uint64_t bytes_ = 0;
  };

  explicit FlightBudget(std::uint64_t limit) : limit_(limit) {}

  std::uint64_t limit() const { return limit_; }
  std::uint64_t used() const { return used_; }

  // Whether anybody was turned away since this was last asked, or still waits.
  bool was_short() {
    std::erase_if(threads_, [](auto& waiter) { return !waiter->isWaiting(); });
    return std::exchange(was_short_, false) || !threads_.empty();
  }

  // An orphan is a call whose caller has gone while the store still holds it, as in the queue of a
  // slow disk. It counts until it is done, or a client could pile them up by connecting again.
  void add_orphan(std::shared_ptr<const std::atomic<bool>> is_done, std::uint64_t bytes) {
    orphans_.push_back({std::move(is_done), bytes});
    orphaned_ += bytes;
    used_ += bytes;
  }

  // Call it about twice a second.
  void release_finished_orphans() {
    const auto release = [this](const Orphan& orphan) {
      if (!*orphan.is_done) return false;
      orphaned_ -= orphan.bytes;
      used_ -= orphan.bytes;
      return true;
    };
    if (std::erase_if(orphans_, release) > 0) wake();
  }

  // Then no connection may go beyond the limit, and no further change is taken.
  bool is_full_of_orphans() const { return orphaned_ >= limit_ / 2 && used_ >= limit_; }

  // Resolves when it is worth asking again.
  kj::Promise<void> when_changed() {
    auto pair = kj::newPromiseAndFulfiller<void>();
    threads_.push_back(kj::mv(pair.fulfiller));
    return kj::mv(pair.promise);
  }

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

  void wake() {
    for (auto& waiter : threads_) waiter->fulfill();
    threads_.clear();
  }

  std::uint64_t limit_;
  std::uint64_t used_ = 0;
  std::vector<Orphan> orphans_;
  std::uint64_t orphaned_ = 0;
  const Account* favoured_ = nullptr;
  bool was_short_ = false;
  std::vector<kj::Own<kj::PromiseFulfiller<void>>> threads_;
};

}  // namespace embank
