#include "actors/commit/rounds.h"

#include <algorithm>
#include <utility>

#include "core/model/errors.h"

namespace embank {
namespace {

void for_each_waiting(auto& jobs, const auto& visit) {
  for (auto& [id, job] : jobs) {
    for (auto& [rank, push] : job.open) visit(push);
    for (auto& [rank, queue] : job.queued) std::ranges::for_each(queue, visit);
  }
}

}  // namespace

void Rounds::Job::fill(const MayJoin& may_join) {
  for (auto& [rank, queue] : queued) {
    for (; !queue.empty() && !open.contains(rank); queue.pop_front()) {
      if (may_join(queue.front(), rank, open)) open.emplace(rank, std::move(queue.front()));
    }
  }
  std::erase_if(queued, [](const auto& ranked) { return ranked.second.empty(); });
}

void Rounds::Job::remove_if(const auto& predicate) {
  std::erase_if(open, [&](const auto& ranked) { return predicate(ranked.second); });
  for (auto& [rank, queue] : queued) std::erase_if(queue, predicate);
  std::erase_if(queued, [](const auto& ranked) { return ranked.second.empty(); });
}

Error Rounds::Job::lateness() const {
  constexpr std::size_t kMostNamed = 16;
  std::vector<std::string> missing;
  for (std::uint32_t rank = 0; rank < size && missing.size() < kMostNamed; ++rank) {
    if (!open.contains(rank)) missing.push_back(std::to_string(rank));
  }
  return {ErrorKind::timeout, concat("the round did not fill in time: ", open.size(), " of ", size,
                                     " pushes arrived, and none from rank ", join(missing),
                                     ". This push is withdrawn")};
}

void Rounds::add(const Round& round, Attempt& push) {
  Job& job = jobs_.try_emplace(round.job, Job{round.size}).first->second;
  if (job.size != round.size) {
    throw invalid_argument("the ranks of a job disagree on their number: rank ", round.rank,
                           " says ", round.size, ", and a push that waits says ", job.size);
  }
  std::deque<Waiting>& queue = job.queued[round.rank];
  if (queue.size() >= kMaxQueuedPerRank) {
    throw Error(ErrorKind::out_of_capacity, concat("rank ", round.rank, " has ", kMaxQueuedPerRank,
                                                   " pushes waiting for later rounds already"));
  }
  queue.push_back(Waiting{std::move(push)});
}

void Rounds::advance(const MayJoin& may_join,
                     const std::function<void(std::span<const Attempt>)>& on_full) {
  for (auto& [id, job] : jobs_) {
    for (job.fill(may_join); job.open.size() == job.size; job.fill(may_join)) {
      std::vector<Attempt> round;
      round.reserve(job.size);
      for (auto& [rank, push] : job.open)
        round.push_back({std::move(push.proposal), std::move(push.retries)});
      job.open.clear();
      on_full(round);
    }
  }
  forget_idle_jobs();
}

void Rounds::expire(Clock::time_point now,
                    const std::function<void(const Attempt&, const Error&)>& on_late) {
  for (auto& each : jobs_) {
    Job& job = each.second;
    const Error late = job.lateness();
    for (auto& [rank, push] : job.open) {
      if (job.open.size() < push.most_arrived) continue;
      push.most_arrived = job.open.size();
      push.lateness = late;
    }
    job.remove_if([&](const Waiting& push) {
      if (push.proposal.deadline > now) return false;
      on_late(push, push.lateness.value_or(late));
      return true;
    });
  }
  forget_idle_jobs();
}

void Rounds::remove_if(const std::function<bool(const Attempt&)>& predicate) {
  for (auto& [id, job] : jobs_) job.remove_if(predicate);
  forget_idle_jobs();
}

void Rounds::forget_idle_jobs() {
  std::erase_if(jobs_, [](const auto& each) {
    return each.second.open.empty() && each.second.queued.empty();
  });
}

Attempt* Rounds::find(const ChangeId& id) {
  Attempt* found = nullptr;
  for_each_waiting(jobs_, [&](Attempt& push) {
    if (push.proposal.id.names_same_change(id)) found = &push;
  });
  return found;
}

std::size_t Rounds::waiting_pushes() const {
  std::size_t count = 0;
  for_each_waiting(jobs_, [&](const Attempt&) { ++count; });
  return count;
}

Clock::time_point Rounds::next_deadline() const {
  auto earliest = Clock::time_point::max();
  for_each_waiting(
      jobs_, [&](const Attempt& push) { earliest = std::min(earliest, push.proposal.deadline); });
  return earliest;
}

}  // namespace embank
