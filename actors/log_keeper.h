#pragma once

#include <deque>
#include <map>

#include "actors/tasks.h"
#include "storage/log_segment.h"

namespace embank {

// Start a new segment at this version, for a checkpoint. It is answered as a source of the
// snapshot.
struct CutTask {
  Version version = 0;
  MarkTask mark;
  std::uint64_t checkpoint = 0;
};

// Holds a part of the call until the abort is as durable as a commit.
struct AbortTask {
  ChangeId id;
  std::shared_ptr<CallState> call;
};

// The last task. It is answered with Logged::closed.
struct CloseTask {};

using DecisionBatch = std::vector<std::shared_ptr<const Decision>>;

using LogTask = std::variant<LoggedChange, LoggedCommit, DecisionBatch, Belonging, DiscardTask,
                             AbortTask, CutTask, CloseTask>;

// Every commit up to this version is as durable as the settings ask, or else the log has failed.
struct Logged {
  Version version = 0;
  std::optional<Error> failure;
  std::vector<Ticket> parts;  // Whose answer waited for a sync.
  bool closed = false;
  // In a cluster: the disk is full. A batch of decisions, even an empty one, tries again.
  std::optional<Error> no_room;
  std::size_t cuts = 0;  // Those made or given up since the last news.
};

// Writes the log. A change is written while the shards stage it, together with room for its commit.
// So a full disk refuses a change, and never a commit. In a cluster, decisions come unannounced:
// they use some spare room, and past that wait in memory. No call throws.
class LogKeeper {
 public:
  // Starts a segment. This alone throws.
  LogKeeper(const LogFolder& folder, const SegmentStart& start, Durability durability,
            const std::vector<LoggedChange>& undecided = {});

  // For a member. This happens only once the lead has let it in, for the directory may be wrong.
  void abandon_on_joining(std::uint64_t first_kept) { first_kept_ = first_kept; }

  // A change is answered as a shard would.
  std::optional<Staged> handle(const LogTask& task);

  // Whether flush() has anything to tell. Commits that come before it share its sync.
  bool has_news() const { return has_news_; }
  Logged flush();

 private:
  void write(const LoggedChange& logged);
  void run(const LoggedCommit& commit);
  void run(const DecisionBatch& decisions);
  void run(const Belonging& belonging);
  void run(const DiscardTask& discard);
  void run(const AbortTask& task);
  void run(const CutTask& task);
  void run(const CloseTask& task);
  std::optional<Staged> run(const LoggedChange& logged);
  void write_decisions();
  void forget(Ticket ticket);
  std::uint64_t cut(SegmentStart start);
  void check_intact() const;
  template <class Work>
  void or_fail_for_good(Work work);

  LogFolder folder_;
  bool syncs_;
  SegmentWriter segment_;
  std::map<Ticket, LoggedChange> undecided_;
  std::uint64_t reserved_ = 0;
  Version committed_;
  bool has_news_ = false;
  bool closed_ = false;
  std::size_t cuts_ = 0;
  std::uint64_t first_kept_ = 0;
  std::vector<Ticket> unsynced_parts_;
  std::vector<std::shared_ptr<CallState>> unsynced_aborts_;
  std::deque<std::shared_ptr<const Decision>> unwritten_;
  std::optional<Error> no_room_;
  std::optional<Error> failure_;
};

}  // namespace embank
