#include "actors/call_admission.h"

namespace embank {
namespace {

template <class... Requests>
bool is_one_of(const AnyCall& call) {
  return (std::holds_alternative<CallPtr<Requests>>(call) || ...);
}

const Change* part_in(const AnyCall& call) {
  const Change* const change = request_of<Change>(call);
  return change != nullptr && change->portion == Portion::part ? change : nullptr;
}

}  // namespace

std::optional<Error> CallAdmission::misdirected(const AnyCall& call) const {
  const StoreSettings& settings = node_.settings;
  const NodeRank& expected = state_of(call).node_rank;
  if (expected.nodes != 0 && expected != settings.node_rank()) {
    return Error(ErrorKind::outdated, concat("node ", quote(settings.node_name),
                                             " has another place than this client knows of"));
  }
  if (settings.cluster.is_single()) return std::nullopt;
  const Change* const change = request_of<Change>(call);
  if (change != nullptr && change->portion == Portion::whole) {
    return invalid_argument("a routed change must be a part or an outline");
  }
  const bool for_any_node = part_in(call) != nullptr || is_job(call, JobRequest::Kind::last) ||
                            is_one_of<Describe, Read, Scan, ReadDense>(call);
  if (for_any_node || settings.leads()) return std::nullopt;
  return invalid_argument("this call is for the lead, ", node_.describe_lead());
}

bool CallAdmission::hold_back(const AnyCall& call) {
  // A full queue is noticed here, but only tick() ends the pause. The waiting changes are released
  // in that same event, so no new change can overtake an earlier one of its client.
  if (full_queue_ == FullQueue::none) full_queue_ = runtime_.full_queue();
  if (pause_for(call) == Pause::none) return false;
  waiting_.push_back(call);
  return true;
}

Pause CallAdmission::pause_for(const AnyCall& call) const {
  if (node_.is_stopping() || is_one_of<JobRequest>(call)) return Pause::none;
  const Change* const change = request_of<Change>(call);
  const Change* const part = part_in(call);
  const Pause of_role = role_.pause(part == nullptr ? change : nullptr);
  if (of_role != Pause::none) return of_role;
  // A commit request brings no rows, and frees the parts that wait for it.
  const bool brings_rows = change != nullptr && change->portion != Portion::commit_request;
  if (brings_rows && full_queue_ != FullQueue::none) return Pause::disk;
  if (is_one_of<Change, Resolve>(call) && wal_.is_full() && role_.checkpoint_error().empty()) {
    return Pause::log;
  }
  if (part != nullptr && !participant_.has_room_for(*part)) return Pause::parts;
  const bool is_early = lags_behind(state_of(call)) || min_version_of(call) > node_.version();
  return is_early && !refusal(call) ? Pause::version : Pause::none;
}

// A member hears of a version a little later than the client that made it.
bool CallAdmission::lags_behind(const CallState& call) const {
  return !node_.settings.leads() && call.seen.epoch != 0 && call.seen.version > node_.version();
}

std::optional<Error> CallAdmission::refusal(const AnyCall& call) const {
  if (is_job(call, JobRequest::Kind::last) || is_job(call, JobRequest::Kind::await)) return {};
  if (node_.is_stopping()) return node_.stop_reason();
  return role_.check_history(state_of(call).seen);
}

std::optional<Error> CallAdmission::full_log() const {
  if (!wal_.is_full()) return std::nullopt;
  const std::string why = role_.checkpoint_error();
  return Error(
      ErrorKind::out_of_capacity,
      concat("the log has grown to twice max_log_bytes, and no checkpoint can be written: ",
             why.empty() ? "the store is closing" : why));
}

void CallAdmission::release(const std::function<void(const AnyCall&)>& begin) {
  const auto may_begin = [this](const AnyCall& call) { return pause_for(call) == Pause::none; };
  // It goes round again, because a change may bring the version that an earlier read waits for.
  while (std::ranges::any_of(waiting_, may_begin)) {
    for (const AnyCall& call : std::exchange(waiting_, {})) {
      if (!hold_back(call)) begin(call);
    }
  }
}

bool CallAdmission::parts_wait_for_room() const {
  return std::ranges::any_of(waiting_, [this](const AnyCall& call) {
    return part_in(call) != nullptr && !participant_.has_room_for(*part_in(call));
  });
}

void CallAdmission::tick(Clock::time_point now) {
  std::erase_if(waiting_, [&](const AnyCall& call) {
    CallState& state = state_of(call);
    const bool is_over = state.deadline <= now || state.abandoned();
    // A call whose pause has just ended is about to begin, so it does not expire.
    if (!is_over || pause_for(call) == Pause::none) return false;
    std::visit(
        [&](const auto& typed) {
          typed->reply.stamp = {node_.epoch(), wal_.logged()};
        },
        call);
    state.finish_part(expiry(call));
    return true;
  });
  full_queue_ = runtime_.full_queue();
}

Clock::time_point CallAdmission::next_deadline() const {
  auto earliest = Clock::time_point::max();
  for (const AnyCall& call : waiting_) earliest = std::min(earliest, state_of(call).deadline);
  return earliest;
}

Error CallAdmission::expiry(const AnyCall& call) const {
  // These are not timeouts, which would tell a client that its earlier attempts were withdrawn too.
  const auto unavailable = [](const std::string& text) {
    return Error(ErrorKind::unavailable, text);
  };
  const StorageSettings& storage = node_.settings.storage;
  switch (const Pause pause = pause_for(call)) {
    case Pause::restore:
      return unavailable(node_.named("the store is still being restored"));
    case Pause::disk:
      return unavailable(node_.named(concat(
          "changes wait for ",
          full_queue_ == FullQueue::log
              ? "the log in " + printable(storage.data_dir)
              : "the checkpoint that is being written to " + printable(storage.checkpoint_dir),
          ": that disk is too slow, or hangs")));
    case Pause::checkpoint:
      if (const std::optional<std::string> hang = runtime_.hung_disk())
        return unavailable(concat("the table waits for a checkpoint, and ", *hang));
      return {kind_of_postponement(*request_of<Change>(call)), role_.explain(pause)};
    case Pause::log:
      return unavailable(
          node_.named("the log is full, and the checkpoint that cuts it is still running in " +
                      printable(storage.checkpoint_dir)));
    case Pause::parts:
      return unavailable(node_.named(concat("it holds ", format_bytes(participant_.bytes()),
                                            " of changes that wait for a commit")));
    case Pause::version:
      if (lags_behind(state_of(call))) {
        return unavailable(concat(node_.describe_self(), " has not heard of version ",
                                  state_of(call).seen.version, " from the lead, ",
                                  node_.describe_lead()));
      }
      return {ErrorKind::timeout,
              concat(node_.settings.leads() ? "the store" : node_.describe_self(),
                     " did not reach min_version ", min_version_of(call),
                     " in time: it is at version ", node_.version())};
    default:
      return unavailable(role_.explain(pause));
  }
}

}  // namespace embank
