// Hedged attempts: when one attempt to reach a node is overdue, another starts beside it. A dead
// address then costs only a short wait, and a slow one still gets its answer.
#pragma once

#include "core/model/errors.h"
#include "net/background_task.h"
#include "net/retry.h"

namespace embank {

// What follows when the first attempt throws NoAnswer.
enum class AfterFailure : std::uint8_t { try_second, give_up };

// Runs first(deadline) on this thread, and after `patience` also second(deadline) on another. Gives
// the earlier answer, which is a result or any error but NoAnswer.
template <class First, class Second>
auto hedged(const Deadline& deadline, Clock::duration patience, AfterFailure after_failure,
            const First& first, const Second& second) -> decltype(first(deadline)) {
  struct Overtaken {
    const void* by;  // Hedges may be nested.
  };
  std::atomic<bool> second_has_failed = false;
  const auto run_second = [&](const Deadline& own) {
    try {
      return second(own);
    } catch (const NoAnswer&) {
      second_has_failed = true;
      throw;
    }
  };
  std::optional<BackgroundTask<decltype(first(deadline))>> task;
  const Clock::time_point overdue = Clock::now() + patience;
  try {
    return first(deadline.checked_by([&] {
      deadline.check_interrupt();
      if (!task && Clock::now() >= overdue) failure_of([&] { task.emplace(deadline, run_second); });
      if (task && task->has_ended() && !second_has_failed) throw Overtaken{&task};
    }));
  } catch (const Overtaken& overtaken) {
    if (overtaken.by != &task) throw;
  } catch (const NoAnswer&) {
    if (after_failure == AfterFailure::give_up) throw;
  }
  return task ? task->take(deadline) : second(deadline);
}

// Runs attempt(i, deadline) for each i from `next` up to `count`, each once the one before it has
// failed or is overdue. If none answers, it throws the last one's NoAnswer.
template <class Attempt>
auto first_to_answer(std::size_t count, const Deadline& deadline, Clock::duration patience,
                     const Attempt& attempt, std::size_t next = 0)
    -> decltype(attempt(next, deadline)) {
  if (next + 1 >= count) return attempt(next, deadline);
  return hedged(
      deadline,
      std::min(patience, deadline.time_for_node() / static_cast<Clock::rep>(count - next)),
      AfterFailure::try_second, [&](const Deadline& own) { return attempt(next, own); },
      [&](const Deadline& own) {
        return first_to_answer(count, own, patience, attempt, next + 1);
      });
}

}  // namespace embank
