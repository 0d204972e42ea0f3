// What a coordinator does when a disk falls behind or hangs. Calls that wait for it end by their
// deadlines, with an error that names it, and those whose callers are gone hold no memory.
#include "actors/coordinator.h"

namespace embank {

// This only ever begins a pause. tick() ends it, and admits the paused changes in the same event,
// so that no new change can overtake an earlier one of its client.
void Coordinator::note_full_queue() {
  if (full_queue_ == FullQueue::none && storage_ != nullptr) full_queue_ = storage_->full_queue();
}

// A commit request brings no rows, and frees the parts that wait for it.
bool Coordinator::waits_for_disk(const AnyCall& call) const {
  const auto* const change = std::get_if<CallPtr<Change>>(&call);
  return full_queue_ != FullQueue::none && change != nullptr &&
         (*change)->request.portion != Portion::commit_request;
}

std::string Coordinator::describe_disk_wait() const {
  const StorageSettings& storage = settings_.storage;
  return concat("changes wait for ",
                full_queue_ == FullQueue::log ? "the log in " + printable(storage.data_dir)
                                              : "the checkpoint that is being written to " +
                                                    printable(storage.checkpoint_dir),
                ": that disk is too slow, or hangs");
}

void Coordinator::watch_disk(Clock::time_point now) {
  if (storage_ == nullptr) return;
  full_queue_ = storage_->full_queue();
  if (logs_changes()) expire_unlogged(now);
  // The lead cannot see this node's disk, and would wait for the share for ever.
  if (std::optional<Following::CheckpointPart>& share = member_.share; share && !share->written) {
    if (const std::optional<std::string> hang = storage_->hung_disk()) {
      share->written = {.checkpoint = share->checkpoint, .failure = *hang};
    }
  }
}

// While the log makes progress, a call may wait for it past its deadline: the answer is near.
void Coordinator::expire_unlogged(Clock::time_point now) {
  constexpr auto kNextLook = std::chrono::milliseconds(50);
  const bool is_due = log_alarm_ <= now;
  const std::optional<std::string> stall = is_due ? storage_->stalled_log() : std::nullopt;
  const auto late = [&](ErrorKind kind) {
    return Error(kind, concat(in_cluster() ? describe_self() + ": " : "",
                              "the call waited for the log, and ", stall.value_or("gave up")));
  };
  if (is_due) log_alarm_ = Clock::time_point::max();
  const auto expires = [&](const CallState& call) {
    if (stall && call.deadline <= now) return true;
    log_alarm_ = std::min(log_alarm_, call.deadline > now ? call.deadline : now + kNextLook);
    return false;
  };

  for (Held& held : held_) {
    if (!held.call->abandoned() && !expires(*held.call)) continue;
    std::exchange(held.call, nullptr)
        ->finish_part(
            late(held.took_version ? ErrorKind::outcome_unknown : ErrorKind::unavailable));
    if (!held.took_version) continue;
    // A restore must still wait for that version to be logged.
    held.call = std::make_shared<CallState>();
    held.call->on_done = [] {};
  }
  std::erase_if(held_, [](const Held& held) { return !held.call; });
  if (!is_due) return;

  for (const Ticket ticket : parts_.unanswered()) {
    PreparedParts::Part& part = *parts_.find(ticket);
    if (!expires(*part.call)) continue;
    part.refusal = late(ErrorKind::unavailable);
    answer_part(ticket);
  }
  std::set<ClientId> refused;
  for (auto& [ticket, change] : changes_) {
    if (!change.logged || change.unanswered == 0 || !expires(*change.call)) continue;
    change.proposal.unlogged = late(ErrorKind::unavailable);
    change.unanswered = 0;
    refused.insert(change.proposal.id.client);
  }
  for (const ClientId client : refused) propose_prepared(client);
}

}  // namespace embank
