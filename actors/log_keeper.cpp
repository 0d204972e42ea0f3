#include "actors/log_keeper.h"

namespace embank {
namespace {

// For the decisions in which a node of a cluster has no part.
constexpr std::uint64_t kRoomForOthers = std::uint64_t{64} << 10;

std::uint64_t room_for_commit(const LoggedChange& logged) {
  return SegmentWriter::kHeaderBytes + commit_bytes_for(logged.change);
}

}  // namespace

LogKeeper::LogKeeper(const LogFolder& folder, const SegmentStart& start, Durability durability,
                     const std::vector<LoggedChange>& undecided)
    : folder_(folder),
      syncs_(durability == Durability::fsync),
      segment_(folder, start, syncs_),
      committed_(start.version) {
  for (const LoggedChange& logged : undecided) write(logged);
  segment_.sync();
  segment_.publish(true);
}

void LogKeeper::check_intact() const {
  if (failure_) throw Error(*failure_);
}

// After a failed commit or sync, nobody knows what the file holds.
template <class Work>
void LogKeeper::or_fail_for_good(Work work) {
  if (failure_) return;
  const std::optional<Error> error = failure_of(work);
  if (!error) return;
  failure_ = Error(ErrorKind::unavailable,
                   concat("the log has failed, so the store serves no more until it is opened ",
                          "again: ", error->what()));
  has_news_ = true;
}

std::optional<Staged> LogKeeper::handle(const LogTask& task) {
  if (closed_) return std::nullopt;
  if (const auto* logged = std::get_if<LoggedChange>(&task)) return run(*logged);
  std::visit([&](const auto& other) { run(other); }, task);
  return std::nullopt;
}

std::optional<Staged> LogKeeper::run(const LoggedChange& logged) {
  std::optional<Error> refusal = failure_of([&] { write(logged); });
  if (refusal) {
    refusal = Error(refusal->kind(), concat("the change was not logged: ", refusal->what()));
  } else if (syncs_ && logged.change.portion == Portion::part) {
    // Its commit is synced on another node.
    unsynced_parts_.push_back(logged.ticket);
    has_news_ = true;
    return std::nullopt;
  }
  return Staged{logged.ticket, std::move(refusal), true};
}

void LogKeeper::write(const LoggedChange& logged) {
  check_intact();
  if (!unwritten_.empty()) write_decisions();
  const std::uint64_t spare = segment_.start().seat.is_alone() ? 0 : kRoomForOthers;
  segment_.append(encode(logged), reserved_ + room_for_commit(logged) + spare);
  undecided_.emplace(logged.ticket, logged);
  reserved_ += room_for_commit(logged);
}

void LogKeeper::run(const LoggedCommit& commit) {
  or_fail_for_good([&] {
    for (const Ticket ticket : commit.tickets) forget(ticket);
    segment_.append(encode(commit), reserved_);
    committed_ = commit.version;
    has_news_ = true;
  });
}

void LogKeeper::run(const DecisionBatch& decisions) {
  unwritten_.insert(unwritten_.end(), decisions.begin(), decisions.end());
  has_news_ = true;
  or_fail_for_good([&] {
    no_room_ = failure_of([&] { write_decisions(); });
    if (no_room_ && no_room_->kind() != ErrorKind::out_of_capacity) throw Error(*no_room_);
  });
}

void LogKeeper::write_decisions() {
  for (; !unwritten_.empty(); unwritten_.pop_front()) {
    const Decision& decision = *unwritten_.front();
    segment_.append(encode(decision), 0);
    for (const PartTicket& part : decision.parts) {
      if (part.node == segment_.start().seat.node) forget(part.number);
    }
    committed_ = decision.version;
  }
  segment_.keep_room(reserved_ + kRoomForOthers);
}

void LogKeeper::run(const Belonging& belonging) {
  or_fail_for_good([&] {
    SegmentStart start = segment_.start();
    start.version = committed_;
    if (std::exchange(start.store, belonging.store) != belonging.store) cut(start);
    segment_.append(encode(belonging), reserved_);
  });
  failure_of([&] { folder_.set_aside_before(std::exchange(first_kept_, 0)); });
}

void LogKeeper::run(const DiscardTask& discard) {
  if (!undecided_.contains(discard.ticket) || failure_) return;
  forget(discard.ticket);
  failure_of([&] { segment_.append(encode_discard(discard.ticket), reserved_); });
}

void LogKeeper::run(const AbortTask& task) {
  std::optional<Error> no_room;
  or_fail_for_good([&] {
    no_room = failure_of([&] { segment_.append(encode_abort(task.id), 0); });
    if (no_room && no_room->kind() != ErrorKind::out_of_capacity) throw Error(*no_room);
  });
  if (no_room && !failure_) return task.call->finish_part(std::move(no_room));
  unsynced_aborts_.push_back(task.call);
  has_news_ = true;
}

void LogKeeper::run(const CutTask& task) {
  SegmentStart start = segment_.start();
  start.version = task.version;
  start.origin = task.checkpoint;
  SnapshotPiece piece{task.mark.snapshot, task.mark.source, SnapshotPiece::Kind::last};
  piece.failure = failure_of([&] {
    check_intact();
    if (!unwritten_.empty()) write_decisions();
    piece.log_segment = cut(start);
  });
  task.mark.snapshot->send(std::move(piece));
  ++cuts_;
  has_news_ = true;
}

void LogKeeper::run(const CloseTask&) {
  closed_ = has_news_ = true;
}

void LogKeeper::forget(Ticket ticket) {
  if (const auto gone = undecided_.extract(ticket)) reserved_ -= room_for_commit(gone.mapped());
}

Logged LogKeeper::flush() {
  if (syncs_) or_fail_for_good([&] { segment_.sync(); });
  has_news_ = false;
  for (const auto& call : std::exchange(unsynced_aborts_, {})) call->finish_part(failure_);
  return {committed_, failure_, std::exchange(unsynced_parts_, {}),
          closed_,    no_room_, std::exchange(cuts_, 0)};
}

std::uint64_t LogKeeper::cut(SegmentStart start) {
  if (syncs_) or_fail_for_good([&] { segment_.sync(); });
  check_intact();
  start.follows = start.number++;
  start.previous_end = segment_.end();
  SegmentWriter next(folder_, start, syncs_);
  // They are written again, so that no segment needs an earlier one.
  for (const auto& each : undecided_) next.append(encode(each.second), reserved_);
  // Pushes would wait for this sync. If they are promised none, it is left to the checkpointer.
  const bool durably = syncs_ || !start.has_changes;
  if (durably) next.sync();
  if (const std::optional<Error> error = failure_of([&] { next.publish(durably); })) {
    or_fail_for_good([&] {
      if (folder_.newest() >= start.number) throw Error(*error);
    });
    throw Error(*error);
  }
  segment_ = std::move(next);
  return start.number;
}

}  // namespace embank
