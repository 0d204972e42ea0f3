#include "actors/log_keeper.h"

namespace embank {
namespace {

std::uint64_t room_for_commit(const LoggedChange& logged) {
  return SegmentWriter::kHeaderBytes + commit_bytes_for(logged.change);
}

}  // namespace

LogKeeper::LogKeeper(const LogFolder& folder, const SegmentStart& start, Durability durability)
    : folder_(folder),
      syncs_(durability == Durability::fsync),
      segment_(folder, start, syncs_),
      committed_(start.version) {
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
  if (const auto* logged = std::get_if<LoggedChange>(&task)) {
    std::optional<Error> refusal = failure_of([&] { write(*logged); });
    if (refusal)
      refusal = Error(refusal->kind(), concat("the change was not logged: ", refusal->what()));
    return Staged{logged->ticket, std::move(refusal), true};
  }
  if (const auto* commit = std::get_if<LoggedCommit>(&task)) {
    or_fail_for_good([&] { write(*commit); });
  } else if (const auto* discard = std::get_if<DiscardTask>(&task)) {
    if (!undecided_.contains(discard->ticket) || failure_) return std::nullopt;
    forget(discard->ticket);
    failure_of([&] { segment_.append(encode_discard(discard->ticket), reserved_); });
  } else {
    const auto& [version, mark] = std::get<CutTask>(task);
    SnapshotPiece piece{mark.snapshot, mark.source, SnapshotPiece::Kind::last};
    piece.failure = failure_of([&, at = version] { piece.log_segment = cut(at); });
    mark.snapshot->send(std::move(piece));
  }
  return std::nullopt;
}

void LogKeeper::write(const LoggedChange& logged) {
  check_intact();
  segment_.append(encode(logged), reserved_ + room_for_commit(logged));
  undecided_.emplace(logged.ticket, logged);
  reserved_ += room_for_commit(logged);
}

void LogKeeper::write(const LoggedCommit& commit) {
  for (const Ticket ticket : commit.tickets) forget(ticket);
  segment_.append(encode(commit), reserved_);
  committed_ = commit.version;
  has_news_ = true;
}

void LogKeeper::forget(Ticket ticket) {
  if (const auto gone = undecided_.extract(ticket)) reserved_ -= room_for_commit(gone.mapped());
}

Logged LogKeeper::flush() {
  if (syncs_) or_fail_for_good([&] { segment_.sync(); });
  has_news_ = false;
  return {committed_, failure_};
}

std::uint64_t LogKeeper::cut(Version version) {
  if (syncs_) or_fail_for_good([&] { segment_.sync(); });
  check_intact();
  SegmentStart start = segment_.start();
  ++start.number;
  start.version = version;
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
