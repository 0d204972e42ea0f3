#pragma once

#include <deque>
#include <map>

#include "actors/shard/tasks.h"
#include "storage/wal/log_segment.h"

namespace embank {

// Start a new segment at this version, for a checkpoint. The checkpointer is sent its number, as a
// piece of the snapshot, and the coordinator counts the task among Logged::receipts.
struct CutTask {
  Version version = 0;
  MarkTask mark;
  std::uint64_t checkpoint = 0;
};

// That checkpoint has been published, so nothing before its cut need be written any more.
struct CoveredTask {
  Version version = 0;
  std::uint64_t checkpoint = 0;
};

// Find out whether the log is still there and could begin a segment. It counts as a receipt.
struct ProbeTask {};

// Log that a change is aborted. The call is not answered until that is as durable as a commit.
struct AbortTask {
  ChangeId id;
  std::shared_ptr<CallState> call;
};

// The last task. It is answered with Logged::closed.
struct CloseTask {};

using DecisionBatch = std::vector<std::shared_ptr<const Decision>>;

using LogTask = std::variant<LoggedChange, DecisionBatch, NodeIdentity, DiscardTask, AbortTask,
                             CutTask, CoveredTask, ProbeTask, CloseTask>;

// Every commit up to this version is as durable as the settings ask, or else the log has failed.
struct Logged {
  Version version = 0;
  std::optional<Error> failure;
  std::vector<Ticket> parts;  // Changes that are now prepared, having waited for a sync.
  bool closed = false;
  // Why nothing can be written now. A batch of decisions, even an empty one, tries again.
  std::optional<Error> blocked;
  // Its files were deleted or moved. It stays blocked, and only a checkpoint keeps a version.
  bool is_lost = false;
  std::size_t receipts = 0;  // How many cuts and probes were done since the last flush().
  std::optional<std::uint64_t> free_bytes;  // On the log's disk. It is looked up now and then.
};

// Writes the write-ahead log. A change is written while the shards prepare it, and disk space is
// reserved for its decision. So a full disk refuses a change, and never a commit. No space can be
// reserved for decisions that this node has no part in: they use a small spare, and then wait in
// memory. The start of a segment can wait too, so that a checkpoint can free a disk that is quite
// full. Only the constructor throws.
class WalWriter {
 public:
  // Starts a segment, and writes the undecided changes into it.
  WalWriter(const LogFolder& folder, const SegmentStart& start, const StoreSettings& settings,
            const std::vector<LoggedChange>& undecided = {});

  // Sets the earlier segments aside, so that no checkpoint deletes them. A member does so only once
  // the lead has let it in, for its directory may be the wrong one.
  void abandon_before(std::uint64_t first_kept);

  using VoteEarly = std::function<void(Prepared)>;
  // A change is answered with Prepared, as by a shard: at once, or else in Logged::parts. On a node
  // that is alone, a large one may be answered through `vote_early`, before its last write. The
  // shards then apply it while the disk is busy, and its call still waits for the decision's write.
  std::optional<Prepared> handle(const LogTask& task, const VoteEarly& vote_early = {});

  const std::optional<Error>& blocked() const { return blocked_; }

  // Whether flush() has anything to tell. Commits that come before it share its sync.
  bool has_news() const { return has_news_; }
  Logged flush();

 private:
  using DecisionPtr = std::shared_ptr<const Decision>;
  using Unwritten = std::variant<DecisionPtr, NodeIdentity, SegmentStart>;

  std::optional<Prepared> run(const LoggedChange& logged, const VoteEarly& vote_early);
  void run(const DecisionBatch& decisions);
  void run(const NodeIdentity& identity);
  void run(const DiscardTask& discard);
  void run(const AbortTask& task);
  void run(const CutTask& task);
  void run(const CoveredTask& task);
  void run(const ProbeTask& task);
  void run(const CloseTask&) { closed_ = has_news_ = true; }

  void write(const LoggedChange& logged, const std::function<void()>& on_certain);
  void write(const DecisionPtr& decision);
  void write(const NodeIdentity& identity);
  void write(const SegmentStart& start) { begin_segment(start, true); }
  void catch_up();
  void try_to_catch_up();
  void begin_segment(SegmentStart start, bool durably);
  std::uint64_t cut(const CutTask& task);
  bool cut_may_wait() const;
  void queue_segment(const SegmentStart& start);
  bool segment_waits() const;
  void set_abandoned_aside();

  void remember(const LoggedChange& logged);
  void forget(Ticket ticket);
  void forget_parts(const Decision& decision);
  enum class Look : std::uint8_t { quick, thorough };
  bool is_lost(Look look);
  void check_intact() const {
    if (failure_) throw Error(*failure_);
  }
  template <class Work>
  void or_fail_for_good(Work work);

  LogFolder folder_;
  std::uint64_t id_;
  bool syncs_;
  bool leads_;
  std::optional<SegmentWriter> segment_;  // Without one, the log is lost or a segment waits.
  SegmentStart latest_;                   // Of the newest segment, which may be one that waits.
  std::deque<Unwritten> unwritten_;       // What waits for room on the disk, in order.
  std::map<Ticket, LoggedChange> undecided_;
  std::uint64_t reserved_ = 0;  // Bytes, for the decisions on those.
  Version committed_;
  bool has_news_ = false;
  bool closed_ = false;
  std::size_t receipts_ = 0;
  std::uint64_t look_at_disk_at_ = 0;  // The segment's size at which free_bytes is next due.
  std::uint64_t first_kept_ = 0;       // Earlier segments are still to be set aside.
  std::vector<Ticket> unsynced_parts_;
  std::vector<std::shared_ptr<CallState>> unsynced_aborts_;
  std::optional<Error> blocked_;
  bool is_lost_ = false;
  std::optional<Error> failure_;
};

}  // namespace embank
