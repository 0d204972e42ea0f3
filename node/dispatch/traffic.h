// What a node counts of its clients' calls. Any thread may write or read.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

namespace embank {

// A counter or gauge.
template <class Number = std::uint64_t>
class Tally {
 public:
  void add(Number amount = 1) { value_.fetch_add(amount, std::memory_order_relaxed); }
  void subtract(Number amount = 1) { value_.fetch_sub(amount, std::memory_order_relaxed); }
  void set(Number value) { value_.store(value, std::memory_order_relaxed); }
  Number get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<Number> value_ = 0;
};

// counts[i] is of the values above bound i - 1 and up to bound i. The last has no upper bound.
template <const auto& Bounds>
struct Histogram {
  void record(double value) {
    counts[std::ranges::lower_bound(Bounds, value) - Bounds.begin()].add();
    sum.add(value);
  }

  // A copy, so that figures derived from it agree while the node goes on counting.
  auto snapshot() const {
    std::array<std::uint64_t, Bounds.size() + 1> copy{};
    std::ranges::transform(counts, copy.begin(), &Tally<>::get);
    return copy;
  }

  std::array<Tally<>, Bounds.size() + 1> counts;
  Tally<double> sum;
};

inline constexpr std::array kSecondsBounds{1e-5,   2.5e-5, 5e-5, 1e-4,  2.5e-4, 5e-4, 1e-3,
                                           2.5e-3, 5e-3,   0.01, 0.025, 0.05,   0.1,  0.25,
                                           0.5,    1.0,    2.5,  5.0,   10.0,   30.0};
inline constexpr std::array kStepsBounds{0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 256.0, 1024.0};

struct Traffic {
  // `commit` is the commit request of a change in a cluster, which only the lead sees.
  enum Method : std::uint8_t {
    pull,
    retrieve,
    contains,
    scan,
    pull_dense,
    push,
    assign,
    remove,
    alter,
    commit,
    other
  };
  static constexpr std::array kMethodNames{"pull",       "retrieve", "contains", "scan",
                                           "pull_dense", "push",     "assign",   "remove",
                                           "alter",      "commit",   "other"};

  // Why a call was refused before it was looked at, or a connection was closed.
  enum Refusal : std::uint8_t {
    unauthorized,
    stale,
    busy,
    too_many_connections,
    bad_message,
    idle,
    stalled
  };
  static constexpr std::array kRefusalNames{
      "unauthorized", "stale", "busy", "too_many_connections", "bad_message", "idle", "stalled"};

  struct Calls {
    Histogram<kSecondsBounds> seconds;  // From the request's arrival until its reply is queued.
    Tally<> errors;
    Tally<> ids;  // Of those that succeeded.
  };

  std::array<Calls, kMethodNames.size()> calls;
  std::array<Tally<>, kRefusalNames.size()> refusals;
  Histogram<kStepsBounds> staleness;  // Of the pushes that this node committed, if it leads.
  Tally<> bytes_received;
  Tally<> bytes_sent;

  // These are gauges.
  Tally<> connections;
  Tally<> shared_memory_connections;
  Tally<> calls_in_progress;
  Tally<> bytes_in_flight;
};

}  // namespace embank
