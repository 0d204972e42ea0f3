#pragma once

#include "actors/caf/supervisor.h"
#include "actors/call.h"
#include "base/poller.h"
#include "client/transport/transport.h"

namespace embank {

// Hands a request to `submit`, and waits for its reply. Throws its Error, or NoAnswer. The wait
// also ends if the store of that supervisor fails.
template <class Request, class Submit>
typename Request::Reply call_and_wait(const Request& request, const CallContext& context,
                                      Submit submit, const Supervisor* supervisor = nullptr) {
  struct Completion {
    std::mutex mutex;
    std::condition_variable changed;
    std::atomic<bool> done = false;
  };
  const auto call = std::make_shared<Call<Request>>();
  const auto completion = std::make_shared<Completion>();
  call->request = request;
  call->seen = context.seen;
  call->author = context.author;
  call->deadline = Clock::now() + context.deadline.time_for_node();
  call->on_done = [completion] {
    const std::lock_guard lock(completion->mutex);
    completion->done = true;
    completion->changed.notify_one();
  };
  submit(call);
  thread_local Poller poller;
  if (!completion->done) poller.poll([&] { return completion->done.load(); });
  try {
    std::unique_lock lock(completion->mutex);
    const auto is_over = [&] {
      return completion->done || (supervisor != nullptr && supervisor->has_failed());
    };
    if (!context.deadline.wait(completion->changed, lock, is_over)) {
      throw NoAnswer(ErrorKind::timeout,
                     concat("the store did not finish the call within ",
                            context.deadline.timeout_seconds(), " s"),
                     true);
    }
    if (supervisor != nullptr && !completion->done) {
      // A change may have reached the log.
      throw Error(
          std::is_same_v<Request, Change> ? ErrorKind::outcome_unknown : ErrorKind::unavailable,
          supervisor->failure().what());
    }
  } catch (...) {
    call->abandon();
    throw;
  }
  if (const std::optional<Error>& error = call->error()) throw Error(*error);
  return std::move(call->reply);
}

}  // namespace embank
