#include "client/routing/prepare_phase.h"

#include <kj/common.h>

#include "net/background_task.h"

namespace embank {
namespace {

// Far less than a lease, because a renewal also tells whether others wait for the room.
constexpr auto kBetweenRenewals = std::chrono::milliseconds(250);

}  // namespace

std::vector<PartTicket> PreparePhase::run(bool is_crowded, ThreadPool& waiters,
                                          const Deadline& deadline) {
  try {
    if (is_crowded) prepare({0}, waiters, deadline);
    for (auto parts = missing_parts(); !parts.empty(); parts = missing_parts()) {
      prepare(parts, waiters, deadline);
    }
  } catch (...) {
    std::erase_if(tickets_, [](const PartTicket& ticket) { return ticket.number == 0; });
    if (!tickets_.empty()) nodes_.give_back(std::move(tickets_));
    throw;
  }
  return std::move(tickets_);
}

std::vector<std::size_t> PreparePhase::missing_parts() {
  std::vector<std::size_t> parts;
  for (std::size_t part = 0; part < tickets_.size(); ++part) {
    if (tickets_[part].number == 0) parts.push_back(part);
  }
  return parts;
}

void PreparePhase::prepare(const std::vector<std::size_t>& parts, ThreadPool& waiters,
                           const Deadline& deadline) {
  on_their_way_ = {parts.begin(), parts.end()};
  // Most changes are prepared before the first renewal is due, and need no thread for that.
  std::optional<BackgroundTask<void>> wal_writer;
  const Clock::time_point due = Clock::now() + kBetweenRenewals;
  const auto start_wal_writer = [&] {
    deadline.check_interrupt();
    if (wal_writer || tickets_.size() == 1 || Clock::now() < due) return;
    wal_writer.emplace(deadline, [this](const Deadline& own) { keep_leases(own); });
  };
  KJ_DEFER({
    const std::lock_guard lock(mutex_);
    on_their_way_.clear();
    changed_.notify_one();
  });
  fan_out(waiters, parts.size(), deadline.checked_by(start_wal_writer),
          [&](std::size_t i, const Deadline& own) {
            const PartTicket ticket = nodes_.prepare(parts[i], own);
            const std::lock_guard lock(mutex_);
            tickets_[parts[i]] = ticket;
            on_their_way_.erase(parts[i]);
          });
}

void PreparePhase::keep_leases(const Deadline& deadline) {
  while (true) {
    renew_all(deadline);
    std::unique_lock lock(mutex_);
    if (changed_.wait_for(lock, kBetweenRenewals, [&] { return on_their_way_.empty(); })) return;
  }
}

void PreparePhase::renew_all(const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  const std::vector<PartTicket> tickets = tickets_;
  const std::set<std::size_t> awaited = on_their_way_;
  lock.unlock();
  if (awaited.empty()) return;
  std::optional<bool> is_any_silent;
  const auto must_yield = [&](std::size_t part) {
    if (*awaited.begin() < part) return true;
    if (!is_any_silent) {
      is_any_silent = std::ranges::any_of(
          awaited, [&](std::size_t each) { return nodes_.is_silent(each, deadline); });
    }
    return *is_any_silent;
  };
  for (std::size_t part = 0; part < tickets.size(); ++part) {
    if (tickets[part].number == 0) continue;
    const Lease lease = nodes_.renew(tickets[part], deadline);
    if (lease == Lease::renewed || (lease == Lease::wanted_by_others && !must_yield(part)))
      continue;
    const std::lock_guard yielding(mutex_);
    if (lease == Lease::wanted_by_others) {
      if (on_their_way_.empty()) return;
      nodes_.give_back({tickets[part]});
    }
    tickets_[part] = {};
  }
}

}  // namespace embank
