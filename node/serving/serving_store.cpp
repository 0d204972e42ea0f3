#include "node/serving/serving_store.h"

#include "actors/recovery/store_state.h"
#include "base/wall_time.h"

namespace embank {
namespace {

void note_sizes(const ServedVersion& served, ReplySizes& sizes) {
  std::uint64_t dense = 0;
  std::uint64_t description =
      ReplySizes::kForName * (served.tables.size() + served.dense_values.size());
  for (const Tensor& tensor : served.dense_values) dense += tensor.values.size_bytes();
  for (const ServedTable& table : served.tables)
    description += ReplySizes::kForShard * table.shards.size();
  sizes.dense = dense;
  sizes.description = description;
}

}  // namespace

ServingStore::ServingStore(const NodeContext& context)
    : context_(context),
      checkpoint_reads_(*context.files),
      deadline_watcher_([this] { watch_deadlines(); }) {}

ServingStore::~ServingStore() {
  shut_down();
  deadline_watcher_.join();
}

void ServingStore::submit_piece(const CallPtr<Read>& call,
                                const std::shared_ptr<SplitRead>& split) {
  accept(call, split);
}

void ServingStore::accept(AnyCall call, std::shared_ptr<SplitRead> split) {
  const std::lock_guard lock(reads_);
  Pending pending{std::move(call), std::move(split), polls_begun_};
  if (try_to_finish(pending)) return;
  waiting_.push_back(std::move(pending));
  waiting_changed_.notify_one();
}

void ServingStore::abandon(CallState& call) {
  call.abandon();
  const std::lock_guard lock(reads_);
  waiting_changed_.notify_one();
}

const ReplySizes& ServingStore::reply_sizes() const {
  return context_.reply_sizes;
}

void ServingStore::shut_down() {
  {
    const std::lock_guard lock(reads_);
    shutting_down_ = true;
    retry_waiting();
    waiting_changed_.notify_one();
  }
  checkpoint_reads_.stop();
}

bool ServingStore::try_to_finish(const Pending& pending) {
  CallState& state = state_of(pending.call);
  if (state.node_rank.nodes != 0 && !state.node_rank.is_alone()) {
    state.finish_part(Error(ErrorKind::outdated, "this node is a follower, and in no cluster"));
    return true;
  }
  const bool is_of_previous =
      pending.split && previous_.lease && pending.split->lease == previous_.lease;
  const LeasedVersion& leased = is_of_previous ? previous_ : current_;
  if (std::optional<Error> reason = reason_to_wait(pending, leased.version.get())) {
    if (shutting_down_) {
      reason = Error(ErrorKind::unavailable, "the follower is shutting down");
    } else if (Clock::now() < state.deadline && !state.abandoned()) {
      return false;
    }
    state.finish_part(std::move(reason));
    return true;
  }
  if (pending.split) pending.split->lease = leased.lease;
  state.do_part([&] {
    std::visit([&](const auto& call) { reply_to(call, *leased.version); }, pending.call);
  });
  return true;
}

// Why the call cannot be answered yet, as the error that it gets if its time runs out.
std::optional<Error> ServingStore::reason_to_wait(const Pending& pending,
                                                  const ServedVersion* served) const {
  const auto problem = [&] { return state_.problem.empty() ? "" : ": " + state_.problem; };
  if (served == nullptr) {
    return Error(ErrorKind::unavailable, "the follower has loaded no checkpoint yet" + problem());
  }
  const Version version = served->lineage.version;
  const Stamp seen = state_of(pending.call).seen;
  if (seen.epoch != 0 && !served->lineage.includes(seen)) {
    // The client may have come from a follower that is a moment ahead.
    if (left_behind_.includes(seen) || polls_ended_ > pending.polls_before) return std::nullopt;
    return Error(ErrorKind::unavailable,
                 concat("this client has seen version ", seen.version,
                        ", and the follower is still at version ", version, problem()));
  }
  if (const Version wanted = min_version_of(pending.call); wanted > version) {
    return Error(ErrorKind::timeout, concat("the follower did not reach min_version ", wanted,
                                            " in time: it is at version ", version, problem()));
  }
  if (std::holds_alternative<CallPtr<Scan>>(pending.call) && served->has_overlays()) {
    return Error(ErrorKind::unavailable,
                 concat("the follower is still storing version ", version, problem()));
  }
  return std::nullopt;
}

void ServingStore::check_history(Stamp seen, const ServedVersion& served) const {
  const Lineage& lineage = served.lineage;
  if (seen.epoch == 0 || lineage.includes(seen)) return;
  const bool has_branched =
      lineage.history.contains({seen.epoch, 0}) && !lineage.history.contains(seen);
  const Version version = has_branched ? lineage.history.went_back_to(seen) : lineage.version;
  throw Error(ErrorKind::rolled_back,
              concat("this client has seen version ", seen.version, ", which does not lead to ",
                     "checkpoint ", printable(served.name), " that the follower serves: the store ",
                     "went back to version ", version),
              version, lineage.history.current());
}

template <class Request>
void ServingStore::reply_to(const CallPtr<Request>& typed, const ServedVersion& served) {
  Call<Request>& call = *typed;
  call.reply.stamp = served.lineage.stamp();
  check_history(call.seen, served);
  if constexpr (std::is_same_v<Request, Hello>) {
    call.reply.client = context_.draw() | 1;  // It keeps no records, so any but 0 will do.
    call.reply.settings = context_.settings;
  } else if constexpr (requires { answer(served, call.request, call.reply); }) {
    answer(served, call.request, call.reply);
  } else if constexpr (std::is_same_v<Request, ListCheckpoints> ||
                       std::is_same_v<Request, ReadCheckpoint>) {
    if (shutting_down_) throw Error(ErrorKind::unavailable, "the follower is shutting down");
    checkpoint_reads_.submit(typed, served);
  } else {
    throw invalid_argument(
        "this node is a read-only follower, and changes no checkpoints or rows: ask the trainer");
  }
  if constexpr (std::is_same_v<Request, Describe>) {
    call.reply.settings = context_.settings;
    call.reply.memory = {context_.settings.memory, served.memory};
    call.reply.is_read_only = true;
    if (call.request.everything) call.reply.follower = status();
  }
}

FollowerStatus ServingStore::status() const {
  const ServedVersion& served = *current_.version;
  const auto lag = state_.behind_since ? Clock::now() - *state_.behind_since : Clock::duration();
  return {state_.folder,
          served.name,
          state_.newest_version,
          std::chrono::duration<double>(lag).count(),
          seconds_since(served.created),
          state_.problem};
}

void ServingStore::switch_to(std::shared_ptr<const ServedVersion> next, FollowerState state) {
  note_sizes(*next, context_.reply_sizes);
  LeasedVersion leased{std::move(next), std::make_shared<char>()};
  const std::lock_guard lock(reads_);
  if (current_.version && !leased.version->lineage.includes(current_.version->lineage.stamp())) {
    left_behind_ = current_.version->lineage;
  }
  previous_ = std::exchange(current_, std::move(leased));
  state_ = std::move(state);
  retry_waiting();
}

bool ServingStore::has_split_reads_of_previous() {
  const std::lock_guard lock(reads_);
  return previous_.lease.use_count() > 1;
}

void ServingStore::retire_previous() {
  LeasedVersion retired;  // Freed once the lock is released.
  const std::lock_guard lock(reads_);
  std::swap(retired, previous_);
}

void ServingStore::replace(std::shared_ptr<const ServedVersion> same) {
  const std::lock_guard lock(reads_);
  current_.version.swap(same);
  retry_waiting();
}

void ServingStore::begin_poll() {
  const std::lock_guard lock(reads_);
  ++polls_begun_;
}

void ServingStore::end_poll() {
  const std::lock_guard lock(reads_);
  polls_ended_ = polls_begun_;
  retry_waiting();
}

void ServingStore::report(FollowerState state) {
  const std::lock_guard lock(reads_);
  state_ = std::move(state);
}

void ServingStore::retry_waiting() {
  std::erase_if(waiting_, [this](const Pending& pending) { return try_to_finish(pending); });
}

void ServingStore::watch_deadlines() {
  std::unique_lock lock(reads_);
  while (!shutting_down_) {
    Clock::time_point earliest = Clock::now() + std::chrono::hours(1);
    for (const Pending& each : waiting_)
      earliest = std::min(earliest, state_of(each.call).deadline);
    waiting_changed_.wait_until(lock, earliest);
    retry_waiting();
  }
}

}  // namespace embank
