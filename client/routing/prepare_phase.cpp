#include "client/routing/prepare_phase.h"

#include <kj/common.h>

#include "net/background_task.h"

namespace embank {
namespace {

// Far less than a lease, because a renewal also tells whether others wait for the room.
constexpr auto kBetweenRenewals = std::chrono::milliseconds(250);
constexpr auto kCrowdedFor = std::chrono::seconds(30);

template <class Request>
std::optional<Error> probe(NodeCalls& nodes, NodeNumber node, const Request& request,
                           const Deadline& deadline) {
  return failure_of([&] {
    nodes.ask_once(node, request, {{}, deadline.within(NodeCalls::kProbeWait)});
  });
}

}  // namespace

std::vector<PartTicket> PreparePhase::run() {
  try {
    // While the nodes are crowded, the first part goes ahead alone. Changes then queue at its node,
    // instead of sending the other nodes parts that they would only release.
    if (scheduler_.now() < crowded_until_.load()) prepare_all({0});
    for (auto parts = missing_parts(); !parts.empty(); parts = missing_parts()) prepare_all(parts);
  } catch (...) {
    std::erase_if(tickets_, [](const PartTicket& ticket) { return ticket.number == 0; });
    if (!tickets_.empty()) release(std::move(tickets_));
    throw;
  }
  return std::move(tickets_);
}

std::vector<std::size_t> PreparePhase::missing_parts() const {
  std::vector<std::size_t> parts;
  for (std::size_t part = 0; part < tickets_.size(); ++part) {
    if (tickets_[part].number == 0) parts.push_back(part);
  }
  return parts;
}

void PreparePhase::prepare_all(const std::vector<std::size_t>& parts) {
  EMBANK_ASSERT(in_flight_.empty() && !keeps_leases_);
  in_flight_ = {parts.begin(), parts.end()};
  // Most changes are prepared before the first renewal is due, and need no thread for renewals.
  Clock::time_point due = scheduler_.now() + kBetweenRenewals;
  const auto keep_leases_if_due = [&] {
    context_.deadline.check_interrupt();
    if (tickets_.size() == 1 || scheduler_.now() < due) return;
    const std::lock_guard lock(mutex_);
    start_thread([&] { scheduler_.post(nodes_.threads, [this] { keep_leases(); }); });
    keeps_leases_ = true;
    due = Clock::time_point::max();
  };
  KJ_DEFER({
    std::unique_lock lock(mutex_);
    in_flight_.clear();
    changed_.notify_all();
    const auto has_ended = [this] { return !keeps_leases_; };
    while (!has_ended()) scheduler_.wait_for(changed_, lock, kBetweenRenewals, has_ended);
  });
  const CallContext renewing = context_.until(context_.deadline.checked_by(keep_leases_if_due));
  std::vector<NodeCalls::FirstRequest> requests;
  requests.reserve(parts.size());
  for (const std::size_t part : parts)
    requests.push_back({parts_[part].node, &parts_[part].change});
  nodes_.fan_out(requests, renewing, [&](std::size_t i, const CallContext& own) {
    const PartTicket ticket = prepare_one(parts_[parts[i]], own);
    const std::lock_guard lock(mutex_);
    tickets_[parts[i]] = ticket;
    in_flight_.erase(parts[i]);
  });
}

// A node that is behind the lead is waited for here. If the whole change began again instead, the
// other nodes would prepare and log their parts over and over.
PartTicket PreparePhase::prepare_one(const PartOnNode& part, const CallContext& context) {
  while (true) {
    try {
      const PartTicket ticket = nodes_.ask(part.node, part.change, context).ticket;
      if (ticket.number != 0) return ticket;
      throw Error(ErrorKind::unavailable, "the node's reply has no ticket");
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::outdated) throw;
      nodes_.probe_lead(context);
      if (!context.deadline.pause(Deadline::kLongestSlice)) throw;
    }
  }
}

void PreparePhase::keep_leases() {
  struct Finished {};
  const auto is_finished = [this] { return in_flight_.empty(); };
  const Deadline deadline = context_.deadline.checked_by([&] {
    const std::lock_guard lock(mutex_);
    if (is_finished()) throw Finished();
  });
  std::unique_lock lock(mutex_);
  while (!is_finished()) {
    lock.unlock();
    try {
      renew_all(deadline);
    } catch (...) {
      // If a lease runs out for want of a renewal, the lead has the change prepared again.
    }
    lock.lock();
    scheduler_.wait_for(changed_, lock, kBetweenRenewals, is_finished);
  }
  keeps_leases_ = false;
  changed_.notify_all();
}

void PreparePhase::renew_all(const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  const std::vector<PartTicket> tickets = tickets_;
  const std::set<std::size_t> awaited = in_flight_;
  lock.unlock();
  if (awaited.empty()) return;
  std::optional<bool> is_any_silent;
  const auto must_yield = [&](std::size_t part) {
    if (*awaited.begin() < part) return true;
    if (!is_any_silent) {
      is_any_silent = std::ranges::any_of(awaited, [&](std::size_t each) {
        return probe(nodes_, parts_[each].node, Describe(), deadline).has_value();
      });
    }
    return *is_any_silent;
  };
  for (std::size_t part = 0; part < tickets.size(); ++part) {
    if (tickets[part].number == 0) continue;
    const Lease lease = renew(tickets[part], deadline);
    if (lease == Lease::renewed || (lease == Lease::wanted_by_others && !must_yield(part)))
      continue;
    const std::lock_guard yielding(mutex_);
    if (lease == Lease::wanted_by_others) {
      if (in_flight_.empty()) return;
      release({tickets[part]});
    }
    tickets_[part] = {};
  }
}

PreparePhase::Lease PreparePhase::renew(const PartTicket& ticket, const Deadline& deadline) {
  const Change renewal{.portion = Portion::part, .parts = {ticket}};
  const std::optional<Error> error = probe(nodes_, ticket.node, renewal, deadline);
  if (error && error->kind() == ErrorKind::outdated) return Lease::lost;
  if (!error || error->kind() != ErrorKind::out_of_capacity) return Lease::renewed;
  crowded_until_ = scheduler_.now() + kCrowdedFor;
  return Lease::wanted_by_others;
}

// Only the lead may free a part. Nobody waits for its answer, since the leases run out anyway.
void PreparePhase::release(std::vector<PartTicket> tickets) {
  Change abort = commit_request_;
  abort.parts = std::move(tickets);
  abort.refusal = Error(ErrorKind::outdated, "the parts are given back");
  const NodeNumber lead = nodes_.map.lead();
  const CallContext context{
      {}, Deadline(NodeCalls::kProbeWait, {}, scheduler_), 0, nodes_.map.rank_of(lead)};
  failure_of([&] {
    scheduler_.post(nodes_.threads, [transport = nodes_.transports[lead], abort, context] {
      failure_of([&] { transport->call(abort, context); });
    });
  });
}

}  // namespace embank
