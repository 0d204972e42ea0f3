#include "actors/durability/wal_writer.h"

#include <set>

namespace embank {
namespace {

// For the decisions in which a node of a cluster has no part.
constexpr std::uint64_t kRoomForOthers = std::uint64_t{64} << 10;
constexpr std::uint64_t kLookAtDiskEvery = std::uint64_t{64} << 20;

std::uint64_t room_for_decision(const LoggedChange& logged) {
  return SegmentWriter::kHeaderBytes + decision_bytes_for(logged.change);
}

std::uint64_t room_for_others(const SegmentStart& start) {
  return start.has_changes && !start.node_rank.is_alone() ? kRoomForOthers : 0;
}

bool is_full_disk(const Error& error) {
  return error.kind() == ErrorKind::out_of_capacity;
}

SegmentStart successor_of(SegmentStart start, Version version) {
  start.follows = start.number++;
  start.version = version;
  return start;
}

}  // namespace

WalWriter::WalWriter(const LogFolder& folder, const SegmentStart& start,
                     const StoreSettings& settings, const std::vector<LoggedChange>& undecided)
    : folder_(folder),
      id_(folder.id()),
      syncs_(settings.storage.durability == Durability::fsync),
      leads_(settings.leads()),
      committed_(start.version) {
  for (const LoggedChange& logged : undecided) remember(logged);
  // A log with no segment at all would look as if it had been lost.
  const bool may_wait = folder.newest() > 0;
  queue_segment(start);
  blocked_ = failure_of([&] { catch_up(); });
  if (blocked_ && (failure_ || !is_full_disk(*blocked_) || !may_wait)) throw Error(*blocked_);
}

void WalWriter::abandon_before(std::uint64_t first_kept) {
  first_kept_ = first_kept;
  if (leads_) failure_of([&] { set_abandoned_aside(); });
}

// If this fails, the next cut tries again.
void WalWriter::set_abandoned_aside() {
  if (first_kept_ > 0) folder_.set_aside_before(first_kept_);
  first_kept_ = 0;
}

// After a failed commit or sync, nobody knows what the file holds.
template <class Work>
void WalWriter::or_fail_for_good(Work work) {
  if (failure_) return;
  const std::optional<Error> error = failure_of(work);
  if (!error || failure_) return;
  failure_ = Error(ErrorKind::unavailable,
                   concat("the log has failed, so the store serves no more until it is opened ",
                          "again: ", error->what()));
  has_news_ = true;
}

bool WalWriter::segment_waits() const {
  return std::ranges::any_of(unwritten_,
                             [](auto& each) { return std::holds_alternative<SegmentStart>(each); });
}

// Writes to a deleted file succeed, so the log must look whether its file is still there.
bool WalWriter::is_lost(Look look) {
  if (is_lost_) return true;
  if (segment_waits()) {
    // A checkpoint may rightly have deleted the open segment, so only the log's id can tell.
    failure_of([&] { is_lost_ = folder_.id() != id_; });
  } else {
    is_lost_ = look == Look::quick ? segment_->is_deleted() : !segment_->is_at_its_path();
  }
  if (!is_lost_) return false;
  blocked_ = Error(ErrorKind::unavailable,
                   concat("the log in ", printable(folder_.path().string()),
                          " was deleted or moved, so the store takes no more changes. Start it ",
                          "again once a checkpoint has saved what it holds"));
  segment_.reset();
  unwritten_.clear();
  has_news_ = true;
  return true;
}

std::optional<Prepared> WalWriter::handle(const LogTask& task, const VoteEarly& vote_early) {
  if (closed_) return std::nullopt;
  if (const auto* logged = std::get_if<LoggedChange>(&task)) return run(*logged, vote_early);
  std::visit(
      [&](const auto& other) {
        if constexpr (!std::is_same_v<decltype(other), const LoggedChange&>) run(other);
      },
      task);
  return std::nullopt;
}

std::optional<Prepared> WalWriter::run(const LoggedChange& logged, const VoteEarly& vote_early) {
  bool has_voted = false;
  std::optional<Error> refusal = failure_of([&] {
    write(logged, [&] {
      if (!vote_early || !latest_.node_rank.is_alone()) return;
      vote_early({logged.ticket, std::nullopt, true});
      has_voted = true;
    });
  });
  if (has_voted) {
    if (refusal) or_fail_for_good([&] { throw Error(*refusal); });
    return std::nullopt;
  }
  if (refusal) {
    refusal = Error(refusal->kind(),
                    concat("the change was not logged: ", refusal->what(),
                           is_full_disk(*refusal) ? ". A checkpoint frees the log's room" : ""));
  } else if (syncs_ && !leads_) {
    // The sync of the lead's decision covers the lead's own part, but no member's.
    unsynced_parts_.push_back(logged.ticket);
    has_news_ = true;
    return std::nullopt;
  }
  return Prepared{logged.ticket, std::move(refusal), true};
}

void WalWriter::run(const DecisionBatch& decisions) {
  has_news_ = true;
  if (is_lost(Look::quick)) {
    for (const DecisionPtr& decision : decisions) forget_parts(*decision);
    return;
  }
  unwritten_.insert(unwritten_.end(), decisions.begin(), decisions.end());
  // A node that is alone has reserved room for every decision, so waiting for more could not help.
  latest_.node_rank.is_alone() ? or_fail_for_good([&] { catch_up(); }) : try_to_catch_up();
}

void WalWriter::run(const NodeIdentity& identity) {
  if (is_lost(Look::thorough)) return;
  if (latest_.store != identity.store) {
    SegmentStart start = successor_of(latest_, committed_);
    start.store = identity.store;
    queue_segment(start);
  }
  unwritten_.emplace_back(identity);
  try_to_catch_up();
  failure_of([&] { set_abandoned_aside(); });
}

void WalWriter::run(const DiscardTask& discard) {
  if (!undecided_.contains(discard.ticket) || failure_) return;
  forget(discard.ticket);
  if (segment_) failure_of([&] { segment_->append(encode_discard(discard.ticket), reserved_); });
}

void WalWriter::run(const AbortTask& task) {
  std::optional<Error> refusal = is_lost(Look::quick) ? blocked_ : std::nullopt;
  or_fail_for_good([&] {
    if (refusal) return;
    refusal = failure_of([&] {
      if (segment_waits()) catch_up();
      segment_->append(encode_abort(task.id), 0);
    });
    if (refusal && !is_full_disk(*refusal)) throw Error(*refusal);
  });
  if (refusal && !failure_) return task.call->finish_part(std::move(refusal));
  unsynced_aborts_.push_back(task.call);
  has_news_ = true;
}

void WalWriter::run(const CutTask& task) {
  SnapshotPiece piece{task.mark.snapshot, task.mark.source, SnapshotPiece::Kind::last};
  piece.failure = failure_of([&] { piece.log_segment = cut(task); });
  task.mark.snapshot->send(std::move(piece));
  ++receipts_;
  has_news_ = true;
}

void WalWriter::run(const CoveredTask& task) {
  const auto own_cut = std::ranges::find_if(unwritten_, [&](const Unwritten& each) {
    const auto* const start = std::get_if<SegmentStart>(&each);
    return start != nullptr && start->origin == task.checkpoint;
  });
  if (is_lost_ || own_cut != unwritten_.end()) {
    for (auto each = unwritten_.begin(); each != own_cut; ++each) {
      if (const auto* const decision = std::get_if<DecisionPtr>(&*each)) forget_parts(**decision);
    }
    unwritten_.erase(unwritten_.begin(), own_cut);
    segment_.reset();  // A deleted file gives its room back only when it is closed.
    committed_ = std::max(committed_, task.version);
    has_news_ = true;
  }
  if (blocked_ && !is_lost(Look::quick)) try_to_catch_up();
}

void WalWriter::run(const ProbeTask&) {
  ++receipts_;
  has_news_ = true;
  if (is_lost(Look::thorough)) return;
  if (blocked_) try_to_catch_up();
  if (!blocked_ && !failure_)
    blocked_ = failure_of([&] { SegmentWriter::try_out(folder_, latest_); });
}

void WalWriter::write(const LoggedChange& logged, const std::function<void()>& on_certain) {
  check_intact();
  if (is_lost(Look::quick)) throw Error(blocked_.value());
  catch_up();
  segment_->append(encode(logged), reserved_ + room_for_decision(logged) + room_for_others(latest_),
                   on_certain);
  remember(logged);
}

void WalWriter::write(const DecisionPtr& decision) {
  segment_->append(encode(*decision), 0);
  forget_parts(*decision);
  committed_ = decision->version;
  has_news_ = true;
}

void WalWriter::write(const NodeIdentity& identity) {
  segment_->append(encode(identity), reserved_);
}

void WalWriter::catch_up() {
  for (; !unwritten_.empty(); unwritten_.pop_front()) {
    std::visit([&](const auto& record) { write(record); }, unwritten_.front());
  }
}

void WalWriter::try_to_catch_up() {
  has_news_ = true;
  or_fail_for_good([&] {
    blocked_ = failure_of([&] {
      catch_up();
      segment_->keep_room(reserved_ + room_for_others(latest_));
    });
    if (blocked_ && !is_full_disk(*blocked_)) throw Error(*blocked_);
  });
}

void WalWriter::queue_segment(const SegmentStart& start) {
  latest_ = start;
  unwritten_.emplace_back(start);
}

void WalWriter::begin_segment(SegmentStart start, bool durably) {
  if (segment_) {
    if (syncs_) or_fail_for_good([&] { segment_->sync(); });
    start.previous_end = segment_->end();
  }
  check_intact();
  SegmentWriter next(folder_, start, syncs_);
  // The undecided changes are written again, so that no segment needs an earlier one.
  for (const auto& each : undecided_) next.append(encode(each.second), reserved_);
  if (durably) next.sync();
  if (const std::optional<Error> error = failure_of([&] { next.publish(durably); })) {
    or_fail_for_good([&] {
      if (folder_.newest() >= start.number) throw Error(*error);
    });
    throw Error(*error);
  }
  segment_ = std::move(next);
  look_at_disk_at_ = 0;
}

// Gives the number of the segment that goes on from the checkpoint, or 0 if none ever will.
std::uint64_t WalWriter::cut(const CutTask& task) {
  check_intact();
  if (is_lost(Look::thorough)) return 0;
  set_abandoned_aside();
  SegmentStart start = successor_of(latest_, task.version);
  start.origin = task.checkpoint;
  const std::optional<Error> error = failure_of([&] {
    catch_up();
    // A sync here holds pushes up, so it is left to the checkpointer unless they need one anyway.
    begin_segment(start, syncs_ || !start.has_changes);
    latest_ = start;
  });
  if (!error) return start.number;
  if (failure_ || !is_full_disk(*error) || !cut_may_wait()) throw Error(*error);
  // The open segment is synced, since only its end tells this log from an old copy at a start.
  if (segment_) or_fail_for_good([&] { segment_->sync(); });
  check_intact();
  queue_segment(start);
  blocked_ = error;
  return start.number;
}

// The checkpoint will delete every segment there is, so none may hold a change that is still to be
// committed. And members cannot reach the marker while the lead has not logged what leads to it.
bool WalWriter::cut_may_wait() const {
  std::set<Ticket> decided;
  for (const Unwritten& each : unwritten_) {
    const auto* const decision = std::get_if<DecisionPtr>(&each);
    if (decision == nullptr) continue;
    if (leads_) return false;
    for (const PartTicket& part : (*decision)->parts) {
      if (part.node == latest_.node_rank.node) decided.insert(part.number);
    }
  }
  return std::ranges::all_of(undecided_,
                             [&](const auto& each) { return decided.contains(each.first); });
}

void WalWriter::remember(const LoggedChange& logged) {
  undecided_.emplace(logged.ticket, logged);
  reserved_ += room_for_decision(logged);
}

void WalWriter::forget(Ticket ticket) {
  if (const auto gone = undecided_.extract(ticket)) reserved_ -= room_for_decision(gone.mapped());
}

void WalWriter::forget_parts(const Decision& decision) {
  for (const PartTicket& part : decision.parts) {
    if (part.node == latest_.node_rank.node) forget(part.number);
  }
}

Logged WalWriter::flush() {
  if (syncs_ && segment_) or_fail_for_good([&] { segment_->sync(); });
  has_news_ = false;
  for (const auto& call : std::exchange(unsynced_aborts_, {})) call->finish_part(failure_);
  std::optional<std::uint64_t> free_bytes;
  if (segment_ && segment_->end() >= look_at_disk_at_) {
    free_bytes = segment_->free_bytes();
    look_at_disk_at_ = segment_->end() + kLookAtDiskEvery;
  }
  return {committed_, failure_, std::exchange(unsynced_parts_, {}), closed_,
          blocked_,   is_lost_, std::exchange(receipts_, 0),        free_bytes};
}

}  // namespace embank
