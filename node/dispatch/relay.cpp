#include "node/dispatch/relay.h"

#include "client/transport/transport.h"
#include "net/background_task.h"

namespace embank {
namespace {

// Each has a thread.
constexpr std::size_t kMostCalls = 4096;

// Routing takes a few round trips, even for a call that is not to wait.
constexpr auto kLeastTime = std::chrono::seconds(1);

// The caller knows whether a change is safe to repeat, so one that may have arrived is left to it.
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

struct Relay::Turn {
  bool is_over = false;
};

struct Relay::Shared {
  std::shared_ptr<Transport> router;
  std::mutex mutex;
  std::condition_variable changed;
  std::size_t calls = 0;
  std::atomic<bool> stopping = false;

  template <class Request>
  void run(Call<Request>& call, const std::vector<std::shared_ptr<Turn>>& earlier) {
    const Deadline deadline(
        std::max<Clock::duration>(call.deadline - Clock::now(), kLeastTime), [&] {
          if (stopping) throw Error(ErrorKind::outcome_unknown, "the node is shutting down");
          if (call.abandoned()) throw Error(ErrorKind::outcome_unknown, "the caller is gone");
        });
    std::unique_lock lock(mutex);
    const auto may_go = [&] { return std::ranges::all_of(earlier, &Turn::is_over); };
    if (!deadline.wait(changed, lock, may_go)) {
      throw Error(ErrorKind::unavailable, "this connection's earlier changes did not end in time");
    }
    lock.unlock();
    deadline.check_interrupt();
    // A change's payload is freed early. A read's ids are still needed for the reply.
    call.reply =
        route(*router,
              std::is_same_v<Request, Read> ? call.request : std::exchange(call.request, Request()),
              {call.seen, deadline});
    if constexpr (std::is_same_v<Request, Read>)
      call.reply.stamp.version = call.reply.oldest_version;
    if constexpr (std::is_same_v<Request, ReadDense>) {
      call.reply.stamp.version = call.reply.oldest_version.value_or(call.reply.stamp.version);
    }
  }
};

Relay::Relay(const StoreSettings& settings, std::shared_ptr<Transport> router)
    : has_rounds_(settings.training.grads_to_wait > 1), shared_(std::make_shared<Shared>()) {
  shared_->router = std::move(router);
}

Relay::~Relay() {
  shared_->stopping = true;
  std::unique_lock lock(shared_->mutex);
  shared_->changed.wait(lock, [&] { return shared_->calls == 0; });
}

void Relay::submit(const AnyCall& call, Order& order) {
  const auto* const change = std::get_if<CallPtr<Change>>(&call);
  const auto turn = std::make_shared<Turn>();
  const std::lock_guard lock(shared_->mutex);
  std::erase_if(order, [](const auto& each) { return each.second->is_over; });
  // Only its own rank's next push waits for a push that waits for its round.
  const auto* const push = change != nullptr ? (*change)->request.as<PushGradients>() : nullptr;
  const bool in_round = has_rounds_ && push != nullptr;
  const std::optional<std::uint32_t> lane = in_round ? push->rank : std::nullopt;
  const bool is_ordered = change != nullptr || std::holds_alternative<CallPtr<Resolve>>(call);
  std::vector<std::shared_ptr<Turn>> earlier;
  for (const auto& [other, last] : order) {
    if (is_ordered && (!other || other == lane)) earlier.push_back(last);
  }
  const auto task = [shared = shared_, call, turn, earlier] {
    std::optional<Error> error;
    std::visit(
        [&](const auto& typed) {
          error = failure_of([&] { shared->run(*typed, earlier); });
          if (error) typed->reply.stamp = {error->epoch(), error->version()};
        },
        call);
    // An interruption says nothing of a change. For any other call that is no matter.
    if (error && error->kind() == ErrorKind::outcome_unknown &&
        !std::holds_alternative<CallPtr<Change>>(call)) {
      error = Error(ErrorKind::unavailable, error->what());
    }
    state_of(call).finish_part(std::move(error));
    const std::lock_guard ending(shared->mutex);
    turn->is_over = true;
    --shared->calls;
    shared->changed.notify_all();
  };
  const std::optional<Error> refusal = failure_of([&] {
    if (shared_->calls >= kMostCalls) {
      throw Error(ErrorKind::unavailable,
                  concat("this node routes ", kMostCalls, " calls already"));
    }
    start_thread([&] { threads_.post(task); });
  });
  if (refusal) return state_of(call).finish_part(refusal);
  ++shared_->calls;
  if (is_ordered) order[lane] = turn;
}

}  // namespace embank
