#pragma once

#include <deque>
#include <functional>
#include <map>

#include "actors/commit/proposal.h"

namespace embank {

// Holds the pushes that wait for other ranks, and gathers them into rounds. Each job has one open
// round, which takes one push from each rank. A rank's further pushes queue for later rounds.
// Nothing is kept of a job that has no waiting push.
class Rounds {
 public:
  // How many pushes of one rank may queue for later rounds.
  static constexpr std::size_t kMaxQueuedPerRank = 64;

  struct Waiting : Attempt {
    // If the round is late, the error describes it as it was at its fullest. So it does not blame
    // a rank that had arrived, and gave up a moment earlier.
    std::size_t most_arrived = 0;
    std::optional<Error> lateness;
  };
  using Open = std::map<std::uint32_t, Waiting>;  // By rank.
  using MayJoin = std::function<bool(const Attempt& push, std::uint32_t rank, const Open& round)>;

  // Queues the push until the next advance(). If this throws a refusal, `push` is left as it was.
  void add(const Round& round, Attempt& push);

  // Moves queued pushes into their open rounds, and drops those that `may_join` refuses. Hands each
  // round that fills to `on_full`, in rank order.
  void advance(const MayJoin& may_join,
               const std::function<void(std::span<const Attempt>)>& on_full);

  // Removes the pushes whose deadline has passed. Each one's error names the missing ranks.
  void expire(Clock::time_point now,
              const std::function<void(const Attempt&, const Error&)>& on_late);

  void remove_if(const std::function<bool(const Attempt&)>& predicate);

  Attempt* find(const ChangeId& id);
  bool empty() const { return jobs_.empty(); }
  std::size_t waiting_pushes() const;
  // The largest time there is, if no push waits.
  Clock::time_point next_deadline() const;

 private:
  struct Job {
    std::uint32_t size = 0;
    Open open;
    std::map<std::uint32_t, std::deque<Waiting>> queued;  // By rank. No queue is empty.

    void fill(const MayJoin& may_join);
    void remove_if(const auto& predicate);
    Error lateness() const;
  };

  void forget_idle_jobs();

  std::map<std::uint64_t, Job> jobs_;
};

}  // namespace embank
