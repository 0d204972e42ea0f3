#include "node/dispatch/relay.h"

namespace embank {
namespace {

// A call that waits occupies a thread.
constexpr std::size_t kMostCalls = 4096;

// Routing takes a few round trips, even for a call that is not to wait.
constexpr auto kLeastTime = std::chrono::seconds(1);

// Retries until the deadline, except for a change that may have arrived: only its client knows
// whether that is safe to repeat.
template <class Request>
typename Request::Reply route(Transport& router, const Request& request,
                              const CallContext& context) {
  bool maybe_delivered = false;
  return until_answered(context.deadline, maybe_delivered, [&] {
    try {
      return router.call(request, context);
    } catch (const NoAnswer& silence) {
      if (!std::is_same_v<Request, Change> || !silence.maybe_delivered()) throw;
      throw Error(ErrorKind::outcome_unknown, silence.what());
    }
  });
}

}  // namespace

template <class Request>
void Relay::run(Transport& router, Call<Request>& call, const std::vector<IsOver>& earlier,
                const RelayThreads::StepAside& step_aside) {
  const Clock::time_point overdue = Clock::now() + Deadline::kLongestSlice;
  const Deadline deadline(std::max<Clock::duration>(call.deadline - Clock::now(), kLeastTime), [&] {
    if (stopping_) throw Error(ErrorKind::outcome_unknown, "the node is shutting down");
    if (call.abandoned()) throw Error(ErrorKind::outcome_unknown, "the caller is gone");
    if (Clock::now() >= overdue) step_aside();
  });
  std::unique_lock lock(mutex_);
  const auto may_go = [&] {
    return std::ranges::all_of(earlier, [](const IsOver& each) { return *each; });
  };
  if (!deadline.wait(changed_, lock, may_go)) {
    throw Error(ErrorKind::unavailable, "this connection's earlier changes did not end in time");
  }
  lock.unlock();
  deadline.check_interrupt();
  // A change's payload is freed early. A read's ids are still needed for the reply.
  call.reply = route(
      router, std::is_same_v<Request, Read> ? call.request : std::exchange(call.request, Request()),
      {.seen = call.seen,
       .deadline = deadline,
       .is_relayed = &router == router_.get(),
       .author = call.author});
  if constexpr (std::is_same_v<Request, Read>) call.reply.stamp.version = call.reply.oldest_version;
  if constexpr (std::is_same_v<Request, ReadDense>) {
    call.reply.stamp.version = call.reply.oldest_version.value_or(call.reply.stamp.version);
  }
}

void Relay::submit(const AnyCall& call, Order& order) {
  const auto* const change = request_of<Change>(call);
  const auto is_over = std::make_shared<bool>();
  const std::lock_guard lock(mutex_);
  std::erase_if(order, [](const auto& each) { return *each.second; });
  // A push that waits for its round holds up only the next push of the same rank.
  const std::optional<Round> round =
      change != nullptr ? round_of(*change, training_) : std::nullopt;
  const Lane lane = round ? Lane({round->job, round->rank}) : std::nullopt;
  const bool is_ordered = change != nullptr || request_of<Resolve>(call);
  std::vector<IsOver> earlier;
  for (const auto& [other, last] : order) {
    if (is_ordered && (!other || other == lane)) earlier.push_back(last);
  }
  Router router = router_;
  if (change != nullptr) {
    Router& own = own_routers_[&order];
    const auto failure = own ? std::nullopt : failure_of([&] { own = make_router_(); });
    if (failure) return state_of(call).finish_part(failure);
    router = own;
  } else if (const auto own = own_routers_.find(&order); own != own_routers_.end() && own->second) {
    // Over the shared router, a writer's call would make it count as there until the deadline.
    router = own->second;
  }
  auto task = [this, call, is_over, earlier,
               router = std::move(router)](const RelayThreads::StepAside& step_aside) mutable {
    std::optional<Error> error;
    std::visit(
        [&](const auto& typed) {
          error = failure_of([&] { run(*router, *typed, earlier, step_aside); });
          if (error) typed->reply.stamp = {error->epoch(), error->version()};
        },
        call);
    // Only a change can have an unknown outcome. Any other interrupted call can simply be repeated.
    if (error && error->kind() == ErrorKind::outcome_unknown && !request_of<Change>(call)) {
      error = Error(ErrorKind::unavailable, error->what());
    }
    state_of(call).finish_part(std::move(error));
    router = nullptr;
    const std::lock_guard ending(mutex_);
    *is_over = true;
    --calls_;
    changed_.notify_all();
  };
  const std::optional<Error> refusal = failure_of([&] {
    if (calls_ >= kMostCalls) {
      throw Error(ErrorKind::unavailable,
                  concat("this node routes ", kMostCalls, " calls already"));
    }
    threads_.run(std::move(task),
                 round || min_version_of(call) > 0 || request_of<JobRequest>(call));
  });
  if (refusal) return state_of(call).finish_part(refusal);
  ++calls_;
  if (is_ordered) order[lane] = is_over;
}

void Relay::forget(const Order& order) {
  const std::lock_guard lock(mutex_);
  own_routers_.erase(&order);
}

}  // namespace embank
