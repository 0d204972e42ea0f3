#include "client/session/session.h"

#include <utility>

#include "base/assert.h"
#include "core/kernels/hash.h"

namespace embank {

namespace {

struct Closed : Error {
  Closed() : Error(ErrorKind::invalid_argument, "the store is closed") {}
};

// How long it may take to withdraw a change whose caller no longer waits.
constexpr auto kBrief = std::chrono::milliseconds(250);

}  // namespace

Session::Session(std::shared_ptr<Transport> transport, ClientOptions options, Scheduler& scheduler)
    : options_(std::move(options)),
      is_in_process_(transport->is_in_process()),
      scheduler_(scheduler),
      transport_(std::move(transport)) {
  if (!(options_.timeout.count() > 0)) {
    throw invalid_argument("timeout must be above 0 seconds, not ", options_.timeout.count());
  }
  author_.client = random_bits() | 1;
  author_.identity = {.job = author_.client, .rank = options_.rank};
}

void Session::join_job(const JobIdentity& identity) {
  const std::lock_guard lock(mutex_);
  author_.identity = identity;
  if (options_.rank) author_.identity.rank = options_.rank;
}

void Session::note_use(const std::string& table) {
  const std::lock_guard lock(mutex_);
  usage_.note_use(table);
}

Usage Session::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_.usage();
}

CallContext Session::unstamped() const {
  const std::lock_guard lock(mutex_);
  return {.deadline = deadline(), .author = author_};
}

StoreSettings Session::settings() const {
  const std::lock_guard lock(mutex_);
  return settings_;
}

TrainingSettings Session::training() const {
  const std::lock_guard lock(mutex_);
  return settings_.training;
}

NodeNumber Session::nodes() const {
  const std::lock_guard lock(mutex_);
  return settings_.cluster.size();
}

Clock::duration Session::timeout() const {
  constexpr std::chrono::duration<double> kForever = std::chrono::years(10);
  return std::chrono::duration_cast<Clock::duration>(std::min(options_.timeout, kForever));
}

Deadline Session::deadline(bool background) const {
  const auto check = [this, background] {
    check_open();
    if (!background && options_.check_interrupt) options_.check_interrupt();
  };
  return Deadline(timeout(), check, scheduler_);
}

std::shared_ptr<Transport> Session::transport() const {
  const std::lock_guard lock(mutex_);
  if (!transport_) throw Closed();
  return transport_;
}

void Session::close() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Transport> last = std::exchange(transport_, nullptr);
  lock.unlock();  // Closing an embedded store can take a while.
  if (last) last->close();
}

CallContext Session::begin(const Deadline& deadline) {
  check_open();
  std::unique_lock lock(mutex_);
  while (!greeted_ || !unchecked_.empty()) {
    greeted_ ? check_one_stamp(lock, deadline) : greet(lock, {.layout_only = true}, deadline);
  }
  return {.seen = seen_, .deadline = deadline, .generation = generation_, .author = author_};
}

void Session::greet(std::unique_lock<std::mutex>& lock, const Hello& hello,
                    const Deadline& deadline) {
  const CallContext greeting{
      .seen = seen_, .deadline = deadline, .generation = generation_, .author = author_};
  lock.unlock();
  const Welcome welcome = call(hello, greeting);
  lock.lock();
  if (generation_ != greeting.generation) return;
  greeted_ = true;
  settings_ = welcome.settings;
  settings_.forget_tables();  // Every change copies the settings, and none needs these.
  if (has_client_id()) return;
  client_ = welcome.client;
  client_epoch_ = welcome.stamp.epoch;
  unconfirmed_.clear();
}

// A reply of another epoch means that the lead has restarted, and still has what the request said
// this client had seen. Whatever else it saw of the old epoch has yet to be checked.
void Session::note(Stamp stamp, const CallContext& context) {
  const std::lock_guard lock(mutex_);
  if (context.generation != generation_) return;
  if (stamp.epoch == seen_.epoch) {
    seen_.version = std::max(seen_.version, stamp.version);
  } else if (context.seen.epoch == seen_.epoch) {
    if (seen_.version > context.seen.version) note_unchecked(seen_);
    seen_ = stamp;
  } else if (context.seen.epoch != 0) {
    note_unchecked(stamp);
  }
}

void Session::note_unchecked(Stamp stamp) {
  unchecked_[stamp.epoch] = std::max(unchecked_[stamp.epoch], stamp.version);
}

// Asks whether the store still has one of the unchecked stamps, and throws rolled_back if not.
void Session::check_one_stamp(std::unique_lock<std::mutex>& lock, const Deadline& deadline) {
  const auto [epoch, version] = *unchecked_.begin();
  const CallContext context{{epoch, version}, deadline, generation_};
  lock.unlock();
  Stamp now;
  try {
    bool maybe_delivered = false;
    now = call_until_answered(*transport(), Describe(), context, maybe_delivered).stamp;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::rolled_back) note_rollback(context.generation, error);
    throw;
  }
  lock.lock();
  if (context.generation != generation_) return;
  const auto checked = unchecked_.find(epoch);
  if (checked != unchecked_.end() && checked->second == version) unchecked_.erase(checked);
  if (now.epoch != seen_.epoch) note_unchecked(std::exchange(seen_, now));
  seen_.version = std::max(seen_.version, now.version);
}

void Session::note_rollback(std::uint64_t generation, const Error& rollback) {
  const std::lock_guard lock(mutex_);
  if (generation != generation_) return;
  if (seen_.version == 0) empty_lost_generation_ = generation;
  usage_.note_rollback(rollback.version());
  // The caller reloads its model from that version, and must hear if that is lost too.
  next_generation({rollback.epoch(), rollback.version()});
}

void Session::start_over(Stamp seen) {
  const std::lock_guard lock(mutex_);
  next_generation(seen);
}

void Session::next_generation(Stamp seen) {
  seen_ = seen;
  unchecked_.clear();
  greeted_ = false;
  client_ = 0;
  ++generation_;
}

bool Session::lost_nothing_of(std::uint64_t generation) const {
  const std::lock_guard lock(mutex_);
  return generation == empty_lost_generation_;
}

void Session::forget_client(ClientId client) {
  const std::lock_guard lock(mutex_);
  if (client == client_) client_ = 0;
}

ChangeId Session::open_change(CallContext& context) {
  std::unique_lock lock(mutex_);
  while (!has_client_id()) greet(lock, {}, context.deadline);
  // A push that waited in the queue takes the newest stamp, so that it is refused if the pushes
  // before it are lost.
  const bool is_behind = context.seen.epoch == 0 || context.seen.epoch == seen_.epoch;
  if (is_behind && context.generation == generation_) context.seen = seen_;
  context.author = author_;
  while (unconfirmed_.size() > kMaxUnconfirmed) unconfirmed_.erase(unconfirmed_.begin());
  ChangeId id{client_, ++last_sequence_, {unconfirmed_.begin(), unconfirmed_.end()}};
  unconfirmed_.insert(id.sequence);
  return id;
}

void Session::confirm(const ChangeId& id) {
  const std::lock_guard lock(mutex_);
  unconfirmed_.erase(id.sequence);
}

void Session::note_commit(const Change& change, const ChangeReply& reply) {
  const std::lock_guard lock(mutex_);
  unconfirmed_.erase(change.id.sequence);
  usage_.note_commit(change, reply);
  Stamp& changed = author_.changed;
  if (reply.applied && (changed.epoch != reply.stamp.epoch || changed.version < reply.version))
    changed = {reply.stamp.epoch, reply.version};
}

// As in a checkpoint call, the timeout bounds only the time in which the checkpoint stands still.
// The change keeps its number, because an earlier attempt may still be on its way.
ChangeReply Session::call_until_not_postponed(Transport& transport, const Change& change,
                                              CallContext& context, bool& maybe_delivered) {
  for (;; context.deadline = deadline()) {
    try {
      return call(transport, change, context, maybe_delivered);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::postponed) throw;
    }
  }
}

ChangeReply Session::commit(Change change, CallContext context, ChangeReply* if_interrupted) {
  EMBANK_ASSERT(change.portion == Portion::whole);
  const std::shared_ptr<Transport> link = transport();
  const auto withdraw = [&] {
    return resolve(*link, change.id,
                   {context.seen, Deadline(kBrief, {}, scheduler_), context.generation});
  };
  // call() sends the change again under the same number. This loop goes round, with a new number,
  // only if the lead has forgotten this client.
  while (true) {
    change.id = open_change(context);
    bool maybe_delivered = false;
    try {
      ChangeReply reply = call_until_not_postponed(*link, change, context, maybe_delivered);
      note_commit(change, reply);
      return reply;
    } catch (const Closed& closed) {
      // Closed tells the caller that nothing changed, so the lead must first promise that.
      ChangeReply reply;
      if (failure_of([&] { reply = withdraw(); })) {
        throw unknown_outcome(closed, link, change.id, context);
      }
      if (!reply.applied) throw;
      return reply;
    } catch (const Error& error) {
      const bool forgotten = error.kind() == ErrorKind::unknown_client;
      if (forgotten) forget_client(change.id.client);
      // These errors are not the lead's decision, so they say nothing about an earlier attempt.
      const bool no_outcome = dynamic_cast<const NoAnswer*>(&error) != nullptr || forgotten ||
                              error.kind() == ErrorKind::unavailable ||
                              error.kind() == ErrorKind::unauthorized;
      if ((maybe_delivered && no_outcome) || error.kind() == ErrorKind::outcome_unknown)
        throw unknown_outcome(error, link, change.id, context);
      confirm(change.id);
      if (!forgotten) throw;
      if (context.deadline.passed()) throw Error(ErrorKind::unavailable, error.what());
    } catch (...) {
      // The user has interrupted the call, so its push must not stay behind and join a round.
      failure_of([&] {
        ChangeReply outcome = withdraw();
        if (if_interrupted != nullptr) *if_interrupted = std::move(outcome);
      });
      throw;
    }
  }
}

ChangeReply Session::resolve(Transport& transport, const ChangeId& id, const CallContext& context) {
  try {
    bool maybe_delivered = false;
    // Without its author, the lead would take a change that it finds for another job's.
    CallContext own = context;
    own.author = unstamped().author;
    ChangeReply reply = call_until_answered(transport, Resolve{id}, own, maybe_delivered);
    note(reply.stamp, context);
    confirm(id);
    return reply;
  } catch (const Error& error) {
    // The lost history took the change with it. The next call will report the rollback.
    if (error.kind() == ErrorKind::rolled_back) return {};
    if (error.kind() != ErrorKind::unknown_client && error.kind() != ErrorKind::outcome_unknown)
      throw;
    throw Error(ErrorKind::unavailable, concat("the outcome cannot be learned: ", error.what()));
  }
}

UnknownOutcome Session::unknown_outcome(const Error& cause,
                                        const std::shared_ptr<Transport>& transport,
                                        const ChangeId& id, const CallContext& context) {
  struct Inquiry {
    // A node can still be asked after close(), but an error must not keep an embedded store alive.
    std::shared_ptr<Transport> remote;
    std::mutex mutex;
    std::optional<ChangeReply> answer;  // The node forgets an outcome once it is confirmed.
  };
  const auto inquiry = std::make_shared<Inquiry>();
  if (!is_in_process_) inquiry->remote = transport;
  auto resolve = [self = shared_from_this(), id, seen = context.seen,
                  generation = context.generation, inquiry]() -> std::optional<Version> {
    const std::lock_guard lock(inquiry->mutex);
    if (!inquiry->answer) {
      const Deadline deadline(self->timeout(), self->options_.check_interrupt, self->scheduler_);
      const auto link = inquiry->remote ? inquiry->remote : self->transport();
      inquiry->answer = self->resolve(*link, id, {seen, deadline, generation});
      inquiry->remote = nullptr;
    }
    if (!inquiry->answer->applied) return std::nullopt;
    return inquiry->answer->version;
  };
  const ErrorKind kind = cause.kind() == ErrorKind::timeout ? cause.kind() : ErrorKind::unavailable;
  return {Error(kind, concat(cause.what(), ". The change may have been applied: call resolve() ",
                             "on this error instead of sending it again")),
          std::move(resolve)};
}

}  // namespace embank
