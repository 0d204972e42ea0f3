#include "actors/cluster/member_role.h"

#include "actors/cluster/membership.h"

namespace embank {
namespace {

// How long a start or a stop waits for a lead that says nothing.
constexpr std::uint32_t kBeatsOfPatience = std::chrono::seconds(2) / kHeartbeat;

std::uint64_t epoch_that_made(Version version, const History& history) {
  const auto epoch = std::find_if(history.epochs.rbegin(), history.epochs.rend(),
                                  [&](const Epoch& each) { return each.start < version; });
  return epoch != history.epochs.rend() ? epoch->id : 0;
}

}  // namespace

void MemberRole::open_epoch(StoreState& state) {
  checkpoints_.open_epoch(state.base);
  rewrites_.discard();
  has_joined_ = has_lost_part_ = false;
  reported_ = 0;
}

Pause MemberRole::pause(const Change* /*commit*/) const {
  if (is_reloading_) return Pause::restore;
  return has_joined_ ? Pause::none : Pause::joining;
}

std::string MemberRole::explain(Pause /*pause*/) const {
  const std::string cause = silent_beats_ >= kBeatsUntilDown ? ", whose peer port it does not reach"
                            : reason_.empty()                ? ""
                                                             : ", because " + reason_;
  return node_.named("it has not been let in by the lead, " + node_.describe_lead() + cause);
}

std::optional<Error> MemberRole::check_history(Stamp seen) const {
  if (seen.epoch == 0 || node_.identity.history.contains(seen)) return std::nullopt;
  // Only the lead can say whether that history is lost, or too new for this node.
  return Error(
      ErrorKind::outdated,
      concat(node_.describe_self(), " is out of touch with the lead, ", node_.describe_lead()));
}

void MemberRole::describe(Description& description) const {
  if (std::optional<StorageStatus>& storage = description.storage) {
    storage->checkpoint_version = checkpoints_.newest();
    storage->checkpoint_running = checkpoints_.is_running();
    storage->checkpoint_error = checkpoints_.error();
  }
}

void MemberRole::submit(const CallPtr<JobRequest>& call) {
  leaving_ = call;
  send_heartbeat();
}

void MemberRole::send_heartbeat(std::vector<Ticket> expired) {
  const History& history = node_.identity.history;
  reported_ = wal_.logged();
  Heartbeat heartbeat{.incarnation = node_.incarnation,
                      .serial = ++heartbeats_,
                      .nonce = nonce_,
                      .store = node_.identity.store,
                      .folder_id = node_.folder_id,
                      .stamp = node_.stamp(),
                      .made_in = epoch_that_made(node_.version(), history),
                      .last_restore = history.last_restore(),
                      .logged = reported_,
                      .reloaded_for = reloaded_for_,
                      .loading = is_reloading_,
                      .lost_part = has_lost_part_,
                      .missed_append = std::exchange(has_missed_append_, false),
                      .accepts_loss = node_.settings.storage.accept_loss,
                      .log_is_lost = wal_.is_lost(),
                      .leaving = leaving_ != nullptr,
                      .failure = node_.failure ? node_.failure->what() : "",
                      .oldest_ticket = participant_.oldest_ticket(),
                      .expired = std::move(expired),
                      .log_bytes = wal_.counted_bytes()};
  checkpoints_.inform(heartbeat);
  rewrites_.inform(heartbeat);
  runtime_.send(node_.settings.cluster.lead(), encode(heartbeat));
}

void MemberRole::on_peer(const PeerEvent& event) {
  if (!event.message) return void(silent_beats_ = kBeatsUntilDown);
  if (event.message->empty()) {  // The link is up.
    silent_beats_ = 0;
    return send_heartbeat();
  }
  const std::optional<Append> append = read_message(node_, event, decode_append);
  if (!append || !is_newest(*append)) return;
  nonce_ = append->nonce;
  silent_beats_ = 0;
  if (append->order == Append::Order::answer) return send_heartbeat();
  if (!is_reloading_ && !node_.failure) on_append(*append);
  if (append->may_leave && leaving_) leave();
}

bool MemberRole::is_newest(const Append& append) {
  if (append.incarnation != node_.incarnation) return false;
  if (append.epoch != lead_epoch_) {
    // A lead that has been replaced cannot have heard a heartbeat that was sent after that.
    if (append.heard <= heartbeats_at_switch_) return false;
    lead_epoch_ = append.epoch;
    heartbeats_at_switch_ = heartbeats_;
  } else if (append.serial <= last_append_) {
    return false;
  }
  last_append_ = append.serial;
  return true;
}

void MemberRole::on_append(const Append& append) {
  using Order = Append::Order;
  if (append.order == Order::follow) return follow(append);
  has_joined_ = false;
  const bool is_news = std::exchange(reason_, append.reason) != append.reason;
  if (append.order == Order::reload && !node_.shutting_down) {
    reloaded_for_ = append.order_id;
    is_reloading_ = true;
    checkpoints_.end(false, true);
    rewrites_.discard();
    participant_.refuse_for_restore();
    checkpointer_.reload(checkpoints_.progress());
  } else if (is_news && (append.order == Order::leave || append.order == Order::lost)) {
    const Error refusal = invalid_argument(node_.describe_lead(), " refuses ",
                                           node_.describe_self(), ", because ", append.reason);
    // A member that has served keeps its rows, since the lead may be the one started wrongly.
    const bool may_wait = has_served_ && append.order == Order::leave;
    may_wait ? node_.context.warn(refusal.what()) : runtime_.stop(refusal);
  }
}

void MemberRole::follow(const Append& append) {
  const bool is_new_epoch = node_.epoch() != append.epoch || node_.identity.store == 0;
  if (has_lost_part_ || (is_new_epoch && !append.identity)) return;
  PreparedParts& parts = participant_.parts();
  if (is_new_epoch) {
    node_.identity = *append.identity;
    wal_.log_identity(node_.identity);
    parts.expire_all();  // Their tickets were sealed for an earlier epoch.
    rewrites_.discard();
  }
  const bool was_out = !std::exchange(has_joined_, true);
  has_served_ = true;
  reason_.clear();
  checkpoints_.on_append(append);
  for (const Ticket ticket : append.voids) parts.mark_void(ticket, append.void_after);

  // The decisions that come meanwhile are asked for again when the shards are ready.
  if (rewrites_.is_catching_up()) return;
  has_missed_append_ = append.after > node_.version();
  if (append.marker) checkpoints_.on_marker(*append.marker);
  for (const std::shared_ptr<const Decision>& decision : append.decisions) {
    if (decision->version <= node_.version()) continue;
    if (has_missed_append_ || !apply(decision)) break;
    if (append.marker) checkpoints_.on_marker(*append.marker);
  }
  if (!has_missed_append_) rewrites_.on_append(append);
  for (const Ticket ticket : parts.void_at(node_.version())) participant_.discard(ticket);
  if (is_new_epoch || was_out || has_missed_append_ || has_lost_part_) send_heartbeat();
}

bool MemberRole::apply(const std::shared_ptr<const Decision>& decision) {
  const auto is_held = [this](const PartTicket& part) { return participant_.revive(part.number); };
  if (!std::ranges::all_of(decision->parts, is_held)) {
    has_lost_part_ = true;
    has_joined_ = false;
    return false;
  }
  std::optional<Commit> commit;
  const std::optional<Error> failure = failure_of([&] {
    const Proposal proposal = rewrites_.proposal_of(decision->commit_request);
    if (rewrites_.is_ready_for(proposal, *decision))
      commit = sequencer_.replay(*decision, proposal);
  });
  if (failure) {
    node_.fail({ErrorKind::unavailable,
                concat("it cannot follow the lead, and serves no more: ", failure->what())});
  }
  if (commit) participant_.apply(*commit, decision);
  return commit.has_value();
}

void MemberRole::on_news(const JobNews& news) {
  if (news.kind == JobNews::Kind::reloaded) {
    is_reloading_ = false;
    if (news.failure) runtime_.stop(node_.failure.value());
  } else if (!checkpoints_.on_written(news.share)) {
    return;
  }
  send_heartbeat();
}

void MemberRole::beat() {
  send_heartbeat(participant_.parts().beat());
  ++silent_beats_;
}

void MemberRole::settle() {
  const bool lead_is_away = silent_beats_ >= kBeatsOfPatience;
  if (has_joined_ || lead_is_away) runtime_.ready();
  if (leaving_ && (lead_is_away || !has_joined_ || node_.failure)) leave();
  if (rewrites_.has_news()) {
    has_missed_append_ = has_missed_append_ || rewrites_.is_for_decision();
    send_heartbeat();
  }
  // The lead sends only so many decisions beyond what it knows to be logged, so a busy member
  // reports between heartbeats too.
  if (has_joined_ && wal_.logged() >= reported_ + Membership::kWindow / 4) send_heartbeat();
}

void MemberRole::leave() {
  if (!wal_.is_quiet()) return;
  std::optional<Error> failure;
  if (has_served_ && checkpoints_.maybe_saved() < node_.version()) {
    const std::string& why = checkpoints_.error();
    failure = wal_.failure_to_stop(
        {ErrorKind::unavailable,
         concat("no checkpoint has the changes after version ", checkpoints_.newest().value_or(0),
                why.empty() ? "" : ": ", why)},
        false);
  }
  std::exchange(leaving_, nullptr)->finish_part(std::move(failure));
}

}  // namespace embank
