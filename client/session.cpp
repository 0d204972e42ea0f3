#include "client/session.h"

namespace embank {

Session::Session(std::shared_ptr<Transport> transport, ClientOptions options)
    : options_(std::move(options)),
      shares_memory_(transport->shares_memory()),
      transport_(std::move(transport)) {
  if (!(options_.timeout.count() > 0)) {
    throw invalid_argument("timeout must be above 0 seconds, not ", options_.timeout.count());
  }
}

StoreSettings Session::settings() const {
  const std::lock_guard lock(mutex_);
  return settings_;
}

Deadline Session::deadline(bool background) const {
  constexpr std::chrono::duration<double> kForever = std::chrono::years(10);
  return Deadline(std::chrono::duration_cast<Clock::duration>(std::min(options_.timeout, kForever)),
                  [this, background] {
                    check_open();
                    if (!background && options_.check_interrupt) options_.check_interrupt();
                  });
}

std::shared_ptr<Transport> Session::transport() const {
  const std::lock_guard lock(mutex_);
  if (!transport_) throw invalid_argument("the store is closed");
  return transport_;
}

void Session::check_open() const {
  transport();
}

void Session::close() {
  std::shared_ptr<Transport> last;  // Destroyed after the lock is released: that can take a while.
  const std::lock_guard lock(mutex_);
  last.swap(transport_);
}

CallContext Session::begin(const Deadline& deadline) {
  check_open();
  std::unique_lock lock(mutex_);
  if (client_ != 0) return {seen_, deadline};
  const CallContext greeting{seen_, deadline};
  lock.unlock();
  const Welcome welcome = call(Hello(), greeting);
  lock.lock();
  if (client_ == 0) {
    client_ = welcome.client;
    seen_ = welcome.stamp;
    settings_ = welcome.settings;
    unconfirmed_.clear();
  }
  return {seen_, deadline};
}

void Session::note(Stamp stamp) {
  const std::lock_guard lock(mutex_);
  if (stamp.epoch == seen_.epoch) seen_.version = std::max(seen_.version, stamp.version);
}

void Session::note_rollback(std::uint64_t epoch) {
  const std::lock_guard lock(mutex_);
  if (epoch != seen_.epoch) return;
  seen_ = {};
  client_ = 0;
}

void Session::forget_client(ClientId client) {
  const std::lock_guard lock(mutex_);
  if (client == client_) client_ = 0;
}

ChangeId Session::open_change(const CallContext& context) {
  while (true) {
    begin(context.deadline);
    const std::lock_guard lock(mutex_);
    if (client_ == 0) continue;  // Another thread has just found the id void.
    while (unconfirmed_.size() > kMaxUnconfirmed) unconfirmed_.erase(unconfirmed_.begin());
    ChangeId id{client_, ++last_sequence_, {unconfirmed_.begin(), unconfirmed_.end()}};
    unconfirmed_.insert(id.sequence);
    return id;
  }
}

void Session::confirm(const ChangeId& id) {
  const std::lock_guard lock(mutex_);
  unconfirmed_.erase(id.sequence);
}

Outcome Session::commit(Change change, const CallContext& context) {
  while (true) {
    change.id = open_change(context);
    bool maybe_delivered = false;
    try {
      Outcome outcome = call(change, context, maybe_delivered);
      confirm(change.id);
      return outcome;
    } catch (const Error& error) {
      const bool forgotten = error.kind() == ErrorKind::unknown_client;
      if (forgotten) forget_client(change.id.client);
      // These are not the lead's verdict, so they say nothing about an earlier attempt.
      const bool no_verdict = dynamic_cast<const NoAnswer*>(&error) != nullptr || forgotten ||
                              error.kind() == ErrorKind::unavailable;
      if (maybe_delivered && no_verdict) throw unknown_outcome(error, change.id, context.seen);
      confirm(change.id);
      if (!forgotten) throw;
      if (context.deadline.passed()) throw Error(ErrorKind::unavailable, error.what());
    } catch (...) {
      // Interrupted. Do not leave the push to join a round that its sender has walked away from.
      constexpr auto kBrief = std::chrono::milliseconds(200);
      failure_of([&] { resolve(change.id, {context.seen, Deadline(kBrief)}); });
      throw;
    }
  }
}

std::optional<Version> Session::resolve(const ChangeId& id, const CallContext& context) {
  try {
    const Outcome outcome = call(Resolve{id}, context);
    confirm(id);
    return outcome.applied ? std::optional(outcome.version) : std::nullopt;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unknown_client) throw;
    throw Error(ErrorKind::unavailable, concat("the outcome cannot be learned: ", error.what()));
  }
}

UnknownOutcome Session::unknown_outcome(const Error& cause, const ChangeId& id, Stamp seen) {
  // The node forgets an outcome once it is confirmed, so the answer is kept for a second call.
  struct Answer {
    std::mutex mutex;
    std::optional<std::optional<Version>> known;
  };
  auto resolve = [self = shared_from_this(), id, seen, answer = std::make_shared<Answer>()] {
    const std::lock_guard lock(answer->mutex);
    if (!answer->known) {
      const CallContext now = self->begin(self->deadline());
      // A history that was rolled back took the change with it.
      answer->known = now.seen.epoch == seen.epoch ? self->resolve(id, now) : std::nullopt;
    }
    return *answer->known;
  };
  const ErrorKind kind = cause.kind() == ErrorKind::timeout ? cause.kind() : ErrorKind::unavailable;
  return {Error(kind, concat(cause.what(), ". The change may have been applied: call resolve() ",
                             "on this error instead of sending it again")),
          std::move(resolve)};
}

}  // namespace embank
