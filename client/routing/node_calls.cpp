#include "client/routing/node_calls.h"

#include <atomic>

#include "base/fork.h"
#include "client/transport/awaited.h"
#include "net/background_task.h"

namespace embank {
namespace {

struct Interrupted {};

// Of the legs' failures, the caller gets the most severe.
int severity(const std::exception_ptr& failure) {
  if (!failure) return 0;
  try {
    std::rethrow_exception(failure);
  } catch (const Interrupted&) {
    return 0;
  } catch (const Error& error) {
    return error.kind() == ErrorKind::rolled_back ? 2 : 1;
  } catch (...) {
    return 3;  // The user's own interruption.
  }
}

}  // namespace

void fan_out(ThreadPool& threads, std::size_t count, const CallContext& context,
             const FanLeg& leg) {
  if (count <= 1) return count == 1 ? leg(0, context) : void();
  const Deadline& deadline = context.deadline;
  Scheduler& scheduler = deadline.scheduler();
  std::mutex mutex;
  std::condition_variable changed;
  std::size_t running = 0;
  std::atomic<bool> failed = false;
  std::vector<std::exception_ptr> failures(count + 1);
  const auto guarded = [&](std::size_t slot, const auto& work) {
    try {
      work();
    } catch (...) {
      failures[slot] = std::current_exception();
      failed = true;
    }
  };
  const auto check_others = [&] {
    if (failed) throw Interrupted();
  };

  // Only the calling thread may run the user's interrupt check.
  const CallContext elsewhere = context.until(deadline.checked_by(check_others));
  guarded(1, [&] {
    for (std::size_t i = 1; i < count; ++i) {
      const std::lock_guard lock(mutex);
      const auto task = [&, i] {
        guarded(i + 1, [&] { leg(i, elsewhere); });
        const std::lock_guard ending(mutex);
        --running;
        changed.notify_one();
      };
      start_thread([&] { scheduler.post(threads, task); });
      ++running;
    }
    leg(0, context.until(deadline.checked_by([&] {
      deadline.check_interrupt();
      check_others();
    })));
  });
  std::unique_lock lock(mutex);
  while (
      !scheduler.wait_for(changed, lock, Deadline::kLongestSlice, [&] { return running == 0; })) {
    lock.unlock();
    if (!failed) guarded(0, [&] { deadline.check_interrupt(); });
    lock.lock();
  }
  if (failed) std::rethrow_exception(*std::ranges::max_element(failures, {}, severity));
}

void NodeCalls::fan_out(const std::vector<FirstRequest>& requests, const CallContext& context,
                        const FanLeg& leg) {
  if (requests.size() <= 1) return fan_out(requests.size(), context, leg);
  std::vector<std::unique_ptr<SentAhead>> sent;
  std::vector<Awaited*> answers;
  for (CallContext own = context; const auto& [node, request] : requests) {
    own.node_rank = map.rank_of(node);
    sent.push_back(transports[node]->send_ahead(request, own));
    if (sent.back()) answers.push_back(&sent.back()->answer());
  }
  thread_local Poller poller;
  // A request that could not be sent must not wait for the answers to the others.
  if (answers.size() == sent.size()) {
    const ForkGuard guard;
    await_all(answers, poller, Clock::now() + context.deadline.slice());
  }
  const auto run = [&](std::size_t i, CallContext own) {
    own.sent_ahead = sent[i].get();
    leg(i, own);
  };
  std::vector<std::size_t> left;
  for (std::size_t i = 0; i < sent.size(); ++i) {
    sent[i] && sent[i]->has_succeeded() ? run(i, context) : left.push_back(i);
  }
  fan_out(left.size(), context, [&](std::size_t i, const CallContext& own) { run(left[i], own); });
}

}  // namespace embank
