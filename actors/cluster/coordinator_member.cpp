// What a node that does not lead does: it reports to the lead, and follows its appends.
#include "actors/coordinator.h"

namespace embank {
namespace {

// A start and a stop wait no longer for a lead that says nothing.
constexpr std::uint32_t kBeatsOfPatience = std::chrono::seconds(2) / kHeartbeat;

std::uint64_t epoch_that_made(Version version, const History& history) {
  const auto epoch = std::find_if(history.epochs.rbegin(), history.epochs.rend(),
                                  [&](const Epoch& each) { return each.start < version; });
  return epoch != history.epochs.rend() ? epoch->id : 0;
}

}  // namespace

void Coordinator::resume_as_member(const StoreState& state) {
  member_.joined = member_.lost_part = false;
  member_.checkpoint = state.base ? state.base->version : 0;
  member_.reported = 0;
}

void Coordinator::send_heartbeat(std::vector<Ticket> expired) {
  member_.reported = logs_changes() ? logged_ : catalog().version;
  cluster_->send(settings_.cluster.lead(),
                 encode(Heartbeat{.incarnation = incarnation_,
                                  .serial = ++member_.heartbeats,
                                  .nonce = member_.nonce,
                                  .store = store_,
                                  .folder_id = folder_id_,
                                  .stamp = stamp(),
                                  .made_in = epoch_that_made(catalog().version, history_),
                                  .last_restore = history_.last_restore(),
                                  .logged = member_.reported,
                                  .checkpoint = member_.checkpoint,
                                  .reloaded_for = member_.reloaded_for,
                                  .loading = restore_step_ != RestoreStep::none,
                                  .lost_part = member_.lost_part,
                                  .missed_append = std::exchange(member_.missed_append, false),
                                  .accepts_loss = settings_.storage.accept_loss,
                                  .log_is_lost = log_is_lost_ && logs_changes(),
                                  .leaving = member_.leaving != nullptr,
                                  .failure = failure_ ? failure_->what() : "",
                                  .oldest_ticket = parts_.oldest(last_ticket_),
                                  .expired = std::move(expired),
                                  .published = member_.published,
                                  .log_bytes = log_bytes_,
                                  .progress = member_.progress->done,
                                  .share = member_.share ? member_.share->written : std::nullopt}));
}

void Coordinator::on_lead_event(const PeerEvent& event) {
  if (!event.message) return void(member_.silent_beats = kBeatsUntilDown);
  if (event.message->empty()) {  // The link is up.
    member_.silent_beats = 0;
    return send_heartbeat();
  }
  Append append;
  if (failure_of([&] { append = decode_append(*event.message); })) return;
  if (append.incarnation != incarnation_) return;
  if (append.epoch != member_.lead_epoch) {
    // A lead that has been replaced cannot have heard a report that was sent after that.
    if (append.heard <= member_.heartbeats_at_switch) return;
    member_.lead_epoch = append.epoch;
    member_.heartbeats_at_switch = member_.heartbeats;
  } else if (append.serial <= member_.last_append) {
    return;
  }
  member_.last_append = append.serial;
  member_.nonce = append.nonce;
  member_.silent_beats = 0;
  if (append.order == Append::Order::answer) return send_heartbeat();
  if (restore_step_ == RestoreStep::none && !failure_) on_append(append);
  if (append.may_leave && member_.leaving) leave();
}

void Coordinator::on_append(const Append& append) {
  if (append.order == Append::Order::follow) return follow(append);
  member_.joined = false;
  const bool is_news = std::exchange(member_.reason, append.reason) != append.reason;
  if (append.order == Append::Order::reload && !shutting_down_) {
    member_.reloaded_for = append.order_id;
    end_share(false, true);
    restore_step_ = RestoreStep::replacing;
    close_log();
  } else if (is_news &&
             (append.order == Append::Order::leave || append.order == Append::Order::lost)) {
    const Error refusal =
        invalid_argument(settings_.cluster.describe(settings_.cluster.lead()), " refuses ",
                         describe_self(), ", because ", append.reason);
    // One that has served keeps its rows, for it may be the lead that was started wrongly.
    const bool may_wait = member_.has_served && append.order == Append::Order::leave;
    may_wait ? storage_->warn(refusal.what()) : cluster_->stop(refusal);
  }
}

void Coordinator::follow(const Append& append) {
  if (member_.lost_part) return;
  const bool joins = history_.current() != append.epoch || store_ == 0;
  if (joins && !append.identity) return;
  if (joins) adopt(*append.identity);
  const bool was_out = !std::exchange(member_.joined, true);
  member_.has_served = true;
  member_.reason.clear();
  member_.checkpoint_error = append.checkpoint_error;
  if (member_.share && (!append.marker || append.marker->checkpoint != member_.share->checkpoint)) {
    end_share(append.published == member_.share->checkpoint, append.keeps_log);
  }
  member_.published = append.published;
  for (const Ticket ticket : append.voids) parts_.mark_void(ticket, append.void_after);

  member_.missed_append = append.after > catalog().version;
  if (append.marker) on_marker(*append.marker);
  for (const std::shared_ptr<const Decision>& decision : append.decisions) {
    if (decision->version <= catalog().version) continue;
    if (member_.missed_append || !follow(decision)) break;
    if (append.marker) on_marker(*append.marker);
  }
  for (const Ticket ticket : parts_.void_at(catalog().version)) free_part(ticket);
  wake_waiting(joins);
  if (joins || was_out || member_.missed_append || member_.lost_part) send_heartbeat();
}

void Coordinator::adopt(const NodeIdentity& identity) {
  store_ = identity.store;
  history_ = identity.history;
  if (!settings_.storage.data_dir.empty()) to_log(identity);
  parts_.expire_all();
}

bool Coordinator::follow(const std::shared_ptr<const Decision>& decision) {
  if (!std::ranges::all_of(decision->parts,
                           [this](const auto& part) { return wake(part.number); })) {
    member_.lost_part = true;
    member_.joined = false;
    return false;
  }
  std::optional<Commit> commit;
  const std::optional<Error> failure = failure_of([&] {
    std::optional<Change> commit_request = decision->commit_request;
    if (auto* const create = commit_request ? commit_request->as<CreateTable>() : nullptr) {
      create->placement = cluster_->placement(create->spec.device);
      if (create->placement.devices.empty()) {
        storage_->warn(describe_fallback(create->spec, create->placement));
        create->placement = cluster_->placement("auto");
      }
    }
    commit = follow_decision(sequencer_, *decision, commit_request, settings_);
  });
  if (failure) {
    fail({ErrorKind::unavailable,
          concat("it cannot follow the lead, and serves no more: ", failure->what())});
    return false;
  }
  apply(commit.value(), decision);
  return true;
}

// Gives a part from before a restart to its shards. False if this node does not have the part.
bool Coordinator::wake(Ticket ticket) {
  PreparedParts::Part* const part = parts_.find(ticket);
  if (part == nullptr || !part->dormant) return part != nullptr;
  ChangePlan plan = plan_change(ticket, *std::exchange(part->dormant, {}), catalog(), settings_);
  if (plan.proposal.refusal) return false;
  part->shards = plan.shards();
  plan.mark_committed();
  send_to_shards(std::move(plan));
  return true;
}

void Coordinator::on_marker(const Marker& marker) {
  if (!marker.owed || member_.share || catalog().version < marker.version) return;
  Following::CheckpointPart& share = member_.share.emplace(marker.checkpoint, marker.version);
  if (catalog().version > marker.version) {
    share.written = {.checkpoint = marker.checkpoint, .failure = "it is past that version"};
    return;
  }
  if (marker.parent && *marker.parent < member_.checkpoint) {
    share.written = {.checkpoint = marker.checkpoint, .failure = "it knows of a later parent"};
    return;
  }
  if (const std::optional<std::string> hang = storage_->hung_disk()) {
    share.written = {.checkpoint = marker.checkpoint, .failure = *hang};
    return;
  }
  BeginTask task{storage_->make_snapshot(), sequencer_.manifest(), {}, {}, member_.progress};
  task.snapshot->full = !marker.parent;
  task.parent_version = marker.parent;
  task.manifest.id = marker.checkpoint;
  share.shards = mark_and_begin(std::move(task));
}

// Not through the checkpointer, whose word could come after the next marker.
void Coordinator::end_share(bool published, bool keeps_log) {
  const std::optional<Following::CheckpointPart> share = std::exchange(member_.share, {});
  if (!share) return;
  for (const ShardName& shard : share->shards) send_to(shard, SettleTask{published});
  storage_->send(EndShareTask{share->checkpoint, share->version, published, keeps_log});
  if (!published) return;
  if (!settings_.storage.data_dir.empty()) to_log(CoveredTask{share->version, share->checkpoint});
  member_.checkpoint = share->version;
  log_bytes_ -= log_bytes_at_marker_;
}

void Coordinator::on_member_news(const JobNews& news) {
  if (news.kind == JobNews::Kind::shared) {
    if (!member_.share || member_.share->checkpoint != news.share.checkpoint) return;
    member_.share->written = news.share;
  } else {
    restore_step_ = RestoreStep::none;
    take_reloaded(news);
    if (news.failure) cluster_->stop(failure_.value());
  }
  send_heartbeat();
}

void Coordinator::leave() {
  if (receipts_due_ > 0) return;
  // The lead may have stopped between publishing that share and saying so.
  const std::optional<Following::CheckpointPart>& share = member_.share;
  const bool has_shared = share && share->written && share->written->failure.empty();
  const Version saved = has_shared ? share->version : member_.checkpoint;
  std::optional<Error> failure;
  if (saved < catalog().version && member_.has_served) {
    failure = failure_to_stop(
        {ErrorKind::unavailable,
         concat("no checkpoint has the changes after version ", member_.checkpoint,
                member_.checkpoint_error.empty() ? "" : ": ", member_.checkpoint_error)});
  }
  std::exchange(member_.leaving, nullptr)->finish_part(std::move(failure));
}

// After every event.
void Coordinator::watch_lead() {
  const bool lead_is_away = member_.silent_beats >= kBeatsOfPatience;
  if (member_.joined || lead_is_away) say_ready();
  if (member_.leaving && (lead_is_away || !member_.joined || failure_)) leave();
  // So that the window stays open between heartbeats.
  const Version logged = logs_changes() ? logged_ : catalog().version;
  if (member_.joined && logged >= member_.reported + Membership::kWindow / 4) send_heartbeat();
}

}  // namespace embank
