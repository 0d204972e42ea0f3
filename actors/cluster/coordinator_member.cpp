// What a node that does not lead does: it reports to the lead, and follows its feeds.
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

void Coordinator::send_report(std::vector<Ticket> expired) {
  member_.reported = logs_changes() ? logged_ : catalog().version;
  cluster_->send(kLeadNode,
                 encode(Report{.incarnation = incarnation_,
                               .serial = ++member_.reports,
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
                               .missed_feed = std::exchange(member_.missed_feed, false),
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
    return send_report();
  }
  Feed feed;
  if (failure_of([&] { feed = decode_feed(*event.message); })) return;
  if (feed.incarnation != incarnation_) return;
  if (feed.epoch != member_.lead_epoch) {
    // A lead that has been replaced cannot have heard a report that was sent after that.
    if (feed.heard <= member_.reports_at_switch) return;
    member_.lead_epoch = feed.epoch;
    member_.reports_at_switch = member_.reports;
  } else if (feed.serial <= member_.last_feed) {
    return;
  }
  member_.last_feed = feed.serial;
  member_.nonce = feed.nonce;
  member_.silent_beats = 0;
  if (feed.order == Feed::Order::answer) return send_report();
  if (restore_step_ == RestoreStep::none && !failure_) obey(feed);
  if (feed.may_leave && member_.leaving) leave();
}

void Coordinator::obey(const Feed& feed) {
  if (feed.order == Feed::Order::follow) return follow(feed);
  member_.joined = false;
  const bool is_news = std::exchange(member_.reason, feed.reason) != feed.reason;
  if (feed.order == Feed::Order::reload && !shutting_down_) {
    member_.reloaded_for = feed.order_id;
    end_share(false, true);
    restore_step_ = RestoreStep::replacing;
    close_log();
  } else if (is_news && (feed.order == Feed::Order::leave || feed.order == Feed::Order::lost)) {
    const Error refusal = invalid_argument(settings_.describe_node(kLeadNode), " refuses ",
                                           describe_self(), ", because ", feed.reason);
    // One that has served keeps its rows, for it may be the lead that was started wrongly.
    const bool may_wait = member_.has_served && feed.order == Feed::Order::leave;
    may_wait ? storage_->warn(refusal.what()) : cluster_->stop(refusal);
  }
}

void Coordinator::follow(const Feed& feed) {
  if (member_.lost_part) return;
  const bool joins = history_.current() != feed.epoch || store_ == 0;
  if (joins && !feed.belonging) return;
  if (joins) adopt(*feed.belonging);
  const bool was_out = !std::exchange(member_.joined, true);
  member_.has_served = true;
  member_.reason.clear();
  member_.checkpoint_error = feed.checkpoint_error;
  if (member_.share && (!feed.marker || feed.marker->checkpoint != member_.share->checkpoint)) {
    end_share(feed.published == member_.share->checkpoint, feed.keeps_log);
  }
  member_.published = feed.published;
  for (const Ticket ticket : feed.voids) parts_.mark_void(ticket, feed.void_after);

  member_.missed_feed = feed.after > catalog().version;
  if (feed.marker) heed(*feed.marker);
  for (const std::shared_ptr<const Decision>& decision : feed.decisions) {
    if (decision->version <= catalog().version) continue;
    if (member_.missed_feed || !follow(decision)) break;
    if (feed.marker) heed(*feed.marker);
  }
  for (const Ticket ticket : parts_.void_at(catalog().version)) free_part(ticket);
  wake_waiting(joins);
  if (joins || was_out || member_.missed_feed || member_.lost_part) send_report();
}

void Coordinator::adopt(const Belonging& belonging) {
  store_ = belonging.store;
  history_ = belonging.history;
  if (!settings_.storage.data_dir.empty()) to_log(belonging);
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
    std::optional<Change> outline = decision->outline;
    if (outline && outline->kind == ChangeKind::create_table) {
      outline->placement = cluster_->placement(outline->spec.device);
      if (outline->placement->devices.empty()) {
        storage_->warn(describe_fallback(outline->spec, *outline->placement));
        outline->placement = cluster_->placement("auto");
      }
    }
    commit = follow_decision(lead_, *decision, outline, settings_);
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
  StagedParts::Part* const part = parts_.find(ticket);
  if (part == nullptr || !part->dormant) return part != nullptr;
  ChangePlan plan = plan_change(ticket, *std::exchange(part->dormant, {}), catalog(), settings_);
  if (plan.proposal.refusal) return false;
  part->shards = plan.shards();
  plan.mark_committed();
  send_to_shards(std::move(plan));
  return true;
}

void Coordinator::heed(const Marker& marker) {
  if (!marker.owed || member_.share || catalog().version < marker.version) return;
  Following::Share& share = member_.share.emplace(marker.checkpoint, marker.version);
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
  BeginTask task{storage_->make_snapshot(), lead_.manifest(), {}, {}, member_.progress};
  task.snapshot->full = !marker.parent;
  task.parent_version = marker.parent;
  task.manifest.id = marker.checkpoint;
  share.shards = mark_and_begin(std::move(task));
}

// Not through the checkpointer, whose word could come after the next marker.
void Coordinator::end_share(bool published, bool keeps_log) {
  const std::optional<Following::Share> share = std::exchange(member_.share, {});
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
  send_report();
}

void Coordinator::leave() {
  if (receipts_due_ > 0) return;
  // The lead may have stopped between publishing that share and saying so.
  const std::optional<Following::Share>& share = member_.share;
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
  if (member_.joined && logged >= member_.reported + Roster::kWindow / 4) send_report();
}

}  // namespace embank
