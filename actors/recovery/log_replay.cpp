#include "actors/recovery/log_replay.h"

#include "actors/recovery/consent.h"
#include "storage/fs/damage.h"
#include "storage/wal/log_extent.h"

namespace embank {
namespace {

constexpr std::uint64_t kDropReadEvery = std::uint64_t{16} << 20;

class LogReplay {
 public:
  LogReplay(const NodeContext& context, Loader& loader, Progress& progress)
      : context_(context), loader_(loader), progress_(progress) {}

  std::optional<Replayed> run(const CheckpointFolder::Origin& origin, bool may_lose) {
    const std::uint64_t newest = log_.newest();
    state_.log_is_missing = newest == 0;
    if (newest == 0 && origin.checkpoint != nullptr) {
      context_.warn(concat("there is no log in ", printable(log_.path().string()),
                           ", so the store starts from the checkpoint of version ", version()));
    }
    std::uint64_t first = 0;
    try {
      first = first_segment_after(origin, log_, context_.settings.leads());
      for (std::uint64_t number = first; number <= newest; ++number)
        replay(number, number == first);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::corrupt_checkpoint) throw;
      give_up_the_rest(origin, error, may_lose);
      return std::nullopt;
    }
    if (torn_) {
      context_.warn(concat(printable(last_path_.string()),
                           " ends in a record that is not whole, as ",
                           "after a crash. It is left out: the store is at version ", version()));
    }
    // The lead's undecided parts are void, because it opens a new epoch.
    if (context_.settings.leads()) prepared_.clear();
    if (!prepared_.empty()) check_same_layout();  // The lead may have committed them.
    for (auto& each : prepared_) state_.undecided.push_back(std::move(each.second));
    return Replayed{
        first,
        began_with_cut_,
        {.number = std::max(newest + 1, first), .previous_end = end_, .follows = last_}};
  }

 private:
  Version version() const { return state_.sequencer.catalog().version; }

  void give_up_the_rest(const CheckpointFolder::Origin& origin, const Error& damage,
                        bool may_lose) const {
    const bool lacks_checkpoint = origin.checkpoint == nullptr && last_ == 0;
    const Loss loss{damage.what(),
                    concat("Put back what is missing or damaged",
                           lacks_checkpoint ? concat(", which may be the checkpoints in ",
                                                     printable(context_.checkpoints().string()))
                                            : ""),
                    version(), extent_of(log_, last_).version};
    if (!may_lose) throw loss.refusal(context_);
    loss.accept(context_, log_.cut_back(last_, end_));
    if (context_.settings.leads() && last_ == 0)
      unlink_log(*context_.files, context_.checkpoints());
  }

  void replay(std::uint64_t number, bool is_first) {
    const Path path = log_.segment(number);
    SegmentReader reader(*context_.files, path);
    if (!context_.settings.leads() && !is_first && reader.start().follows != last_) return;
    check_start(path, reader.start(), number, is_first);
    if (is_first) began_with_cut_ = reader.start().follows != 0;
    last_path_ = path;
    last_ = number;
    written_at_ = reader.start().node_rank;
    prepared_.clear();
    for (end_ = reader.offset(); const auto record = reader.next(); end_ = reader.offset()) {
      reading(path, [&] { replay(*record); });
      state_.log_bytes += record->body.size();
      progress_.advance(record->body.size());
      // Reading, like writing, is quicker into pages that were just given back.
      if (end_ / kDropReadEvery != reader.offset() / kDropReadEvery)
        failure_of([&] { context_.files->reopen(path)->release(end_); });
    }
    const SegmentReader::Rest rest = reader.rest();
    if (rest == SegmentReader::Rest::more_records) throw damaged(path, "is damaged at byte ", end_);
    torn_ = rest == SegmentReader::Rest::torn;
    // What a killed process wrote may not be on the disk yet, and it is about to be served.
    if (context_.settings.storage.durability == Durability::fsync)
      context_.files->reopen(path)->sync();
  }

  void check_start(const Path& path, const SegmentStart& start, std::uint64_t number,
                   bool is_first) {
    if (state_.store == 0) state_.store = start.store;
    if (start.store != state_.store && start.store != 0) throw damaged(path, "is of another store");
    if (start.number != number) throw damaged(path, "is segment ", start.number, " of the log");
    if (!is_first && start.previous_end != end_) {
      throw damaged(last_path_, "is damaged or cut short: its records end at byte ", end_, ", but ",
                    printable(path.string()), " says ", start.previous_end);
    }
    // A member's epochs come from its identity records, and not from the starts of its segments.
    const bool same_epoch = start.epoch == state_.history.current() || !context_.settings.leads();
    if (start.version != version() && (start.has_changes || !same_epoch)) {
      throw damaged(path, "starts at version ", start.version,
                    ", but what comes before it ends at ", version());
    }
    if (!same_epoch) state_.history.open({start.epoch, version()});
  }

  void replay(const SegmentReader::Record& record) {
    switch (record.type) {
      case RecordType::change: {
        LoggedChange logged = decode_change(record.body);
        return void(prepared_[logged.ticket] = std::move(logged));
      }
      case RecordType::discard:
        return void(prepared_.erase(decode_discard(record.body)));
      case RecordType::commit:
        return replay(completed(decode_commit(record.body)));
      case RecordType::decision:
        return replay(decode_decision(record.body));
      case RecordType::abort:
        return state_.sequencer.replay_abort(decode_abort(record.body));
      case RecordType::identity:
        if (written_at_ == node_rank_) state_.history = decode_identity(record.body).history;
        return;
      default:
        expect(false, "a record is of an unknown type");
    }
  }

  Change& prepared(Ticket ticket) {
    expect(prepared_.contains(ticket), "a commit names a change that is not there");
    return prepared_.at(ticket).change;
  }

  // Completes a commit record of the first release, which left out what its changes say already.
  Decision completed(Decision commit) {
    for (PartTicket& part : commit.parts) {
      part.node = node_rank_.node;
      commit.changes.push_back(prepared(part.number).id);
    }
    const Change& first = prepared(commit.parts.front().number);
    if (first.kind() != ChangeKind::push) commit.commit_request = commit_request_of(first);
    return commit;
  }

  void replay(Decision decision) {
    check_same_layout();
    std::vector<LoggedChange> parts;
    for (const PartTicket& part : decision.parts) {
      if (part.node != node_rank_.node) continue;
      parts.push_back({part.number, std::move(prepared(part.number))});
      prepared_.erase(part.number);
    }
    loader_.replay(parts, decision);
    if (context_.settings.leads() && !node_rank_.is_alone()) {
      state_.decisions.add(std::make_shared<const Decision>(std::move(decision)));
    }
  }

  void check_same_layout() const {
    if (written_at_ == node_rank_) return;
    throw Error(ErrorKind::unavailable,
                concat("the layout has changed: ", printable(last_path_.string()),
                       " holds changes of node ", written_at_.node + 1, " of ", written_at_.nodes,
                       " that no checkpoint has, and this is node ", node_rank_.node + 1, " of ",
                       node_rank_.nodes, ". Start the old layout and write a checkpoint first"));
  }

  const NodeContext& context_;
  LogFolder log_ = context_.log();
  Loader& loader_;
  StoreState& state_ = loader_.state();
  Progress& progress_;
  NodeRank node_rank_ = context_.settings.node_rank();
  NodeRank written_at_;                      // The node that wrote the segment being read.
  std::map<Ticket, LoggedChange> prepared_;  // The changes that have no decision yet.
  std::uint64_t last_ = 0;                   // The number of the last segment that was read, or 0.
  Path last_path_;
  std::uint64_t end_ = 0;  // Where its last whole record ends.
  bool torn_ = false;
  bool began_with_cut_ = false;
};

}  // namespace

std::optional<Replayed> replay_log(const NodeContext& context,
                                   const CheckpointFolder::Origin& origin, Loader& loader,
                                   Progress& progress, bool may_lose) {
  return LogReplay(context, loader, progress).run(origin, may_lose);
}

void check_log_is_own(const NodeContext& context, std::optional<std::uint64_t> store) {
  const std::vector<std::uint64_t> numbers = context.log().segments();
  if (numbers.empty()) return;
  const Path path = context.log().segment(numbers.back());
  std::optional<SegmentReader> reader;
  if (failure_of([&] { reader.emplace(*context.files, path); })) return;  // The replay reports it.
  const SegmentStart& start = reader.value().start();
  if (start.node_rank.node != context.settings.node) {
    throw Error(
        ErrorKind::unavailable,
        concat(printable(context.settings.storage.data_dir), " is the data_dir of node ",
               start.node_rank.node + 1, " of ", start.node_rank.nodes, ", and this is node ",
               context.settings.node + 1, ". A node in a new place needs an empty one"));
  }
  if (start.store == 0 || start.store == store.value_or(start.store)) return;
  bool has_changes = start.version > 0;
  while (const auto record = has_changes ? std::nullopt : reader->next()) {
    has_changes = record->type == RecordType::commit || record->type == RecordType::decision;
  }
  if (!has_changes) return;
  throw damaged(path, "is of another store than the checkpoints in ",
                printable(context.settings.storage.checkpoint_dir), ": its identity is ",
                to_hex(start.store), ". ", kCheckBothFolders);
}

StoreIdentity identity_in_log(const NodeContext& context) {
  if (context.settings.storage.data_dir.empty()) return {};
  std::vector<std::uint64_t> numbers = context.log().segments();
  // A member keeps the segments of a store that the cluster has left, until the next checkpoint.
  if (!context.settings.leads()) std::ranges::reverse(numbers);
  for (const std::uint64_t number : numbers) {
    try {
      const Path path = context.log().segment(number);
      const std::uint64_t store = SegmentReader(*context.files, path).start().store;
      return {store, path};
    } catch (const Error& error) {
      // A damaged segment is skipped. If it is needed, the replay reports it.
      if (error.kind() != ErrorKind::corrupt_checkpoint) throw;
    }
  }
  return {};
}

}  // namespace embank
